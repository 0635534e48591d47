#include "vk/commands.h"

#include "base/error.h"

namespace vkd {
namespace {

constexpr VkPipelineStageFlags kCompute = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
constexpr VkAccessFlags kShaderAccess = VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT;

}  // namespace

Commands::Commands(const Context& context, VkCommandPool pool)
    : buffer_(nullptr, {&context, pool}) {
  const VkCommandBufferAllocateInfo info{VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, nullptr,
                                         pool, VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
  VkCommandBuffer made = VK_NULL_HANDLE;
  api().vkAllocateCommandBuffers.checked(context.handle(), &info, &made);
  buffer_.reset(made);
  const VkCommandBufferBeginInfo begin{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  api().vkBeginCommandBuffer.checked(made, &begin);
}

void Commands::barrier() const {
  const VkMemoryBarrier barrier{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr,
                                VK_ACCESS_SHADER_WRITE_BIT, kShaderAccess};
  api().vkCmdPipelineBarrier(get(), kCompute, kCompute, 0, 1, &barrier, 0, nullptr, 0, nullptr);
}

void Commands::finish() const {
  constexpr VkPipelineStageFlags kStages = kCompute | VK_PIPELINE_STAGE_TRANSFER_BIT;
  const VkMemoryBarrier barrier{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr,
                                VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT,
                                kShaderAccess | VK_ACCESS_TRANSFER_READ_BIT |
                                    VK_ACCESS_TRANSFER_WRITE_BIT | VK_ACCESS_HOST_READ_BIT};
  api().vkCmdPipelineBarrier(get(), kStages, kStages | VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &barrier,
                             0, nullptr, 0, nullptr);
  api().vkEndCommandBuffer.checked(get());
}

void Commands::Free::operator()(VkCommandBuffer buffer) const {
  if (!context->may_release()) return;
  context->api().vkFreeCommandBuffers(context->handle(), pool, 1, &buffer);
}

Lane::Lane(Context& context) : context_(context) {
  VkCommandPoolCreateInfo info{VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO};
  info.queueFamilyIndex = context.physical().queue_family;
  pool_ =
      context.make(context.api().vkCreateCommandPool, context.api().vkDestroyCommandPool, &info);
}

void Lane::execute(Span<Commands> submissions) {
  try {
    submit_and_wait(submissions);
  } catch (...) {
    context_.settle();
    fences_ = {};  // nobody knows which are signalled
    throw;
  }
}

void Lane::submit_and_wait(Span<Commands> submissions) {
  const DeviceApi& api = context_.api();
  size_t submitted = 0;
  for (size_t done = 0; done < submissions.size(); ++done) {
    for (; submitted < submissions.size() && submitted < done + fences_.size(); ++submitted) {
      Owned<VkFence>& fence = fences_[submitted % fences_.size()];
      const VkFenceCreateInfo info{VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
      if (!fence.get()) fence = context_.make(api.vkCreateFence, api.vkDestroyFence, &info);
      context_.submit(submissions[submitted].get(), fence.get());
    }
    VkFence first = fences_[done % fences_.size()].get();
    context_.wait(first);
    api.vkResetFences.checked(context_.handle(), 1, &first);
  }
}

}  // namespace vkd
