#include "runtime/recording.h"

#include <algorithm>

#include "format/tensor.h"

namespace vkd {
namespace {

constexpr uint32_t kOverflowFlag = 0xFFFFFFFF;

// Takes a descriptor set from `sets` for each dispatch.
void record_submission(const DeviceApi& api, const Commands& commands, const Submission& submission,
                       const Pipelines& pipelines, const VkDescriptorSet*& sets) {
  constexpr VkPipelineBindPoint kPoint = VK_PIPELINE_BIND_POINT_COMPUTE;
  VkCommandBuffer buffer = commands.get();
  const Pipeline* bound = nullptr;
  for (const Stage& stage : submission) {
    if (bound) commands.barrier();
    for (const auto& [index, grid, base, bindings, push] : stage) {
      if (bound != &pipelines[index]) {
        bound = &pipelines[index];
        api.vkCmdBindPipeline(buffer, kPoint, bound->handle.get());
      }
      VkPipelineLayout layout = bound->layout->of_pipeline.get();
      api.vkCmdBindDescriptorSets(buffer, kPoint, layout, 0, 1, sets++, 0, nullptr);
      if (!push.empty()) {
        api.vkCmdPushConstants(buffer, layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, 4 * count_of(push),
                               push.data());
      }
      if (base[0] || base[1]) {
        api.vkCmdDispatchBase(buffer, base[0], base[1], 0, grid[0], grid[1], 1);
      } else {
        api.vkCmdDispatch(buffer, grid[0], grid[1], 1);
      }
    }
  }
  commands.finish();
}

void copy_in(const vkd_tensor& input, uint8_t* target) {
  const auto* first = static_cast<const uint8_t*>(input.data);
  if (input.dtype == VKD_BOOL) {  // shaders count on 0 and 1
    std::transform(first, first + input.bytes, target, [](uint8_t byte) { return byte != 0; });
  } else {
    std::copy_n(first, input.bytes, target);
  }
}

}  // namespace

Recording::Recording(Device& device, Lane& lane, const Pipelines& pipelines, Executable executable,
                     const MemoryOf& memory_of)
    : lane_(lane), executable_(std::move(executable)) {
  for (const Buffer& buffer : executable_.buffers) {
    const bool is_flags = buffer.kind == stored::BufferKind::FLAGS;
    if (is_flags) {
      if (flags_.size()) damaged("an executable has two sets of flags");
      flags_ = device.memory.allocate(buffer.size, Place::kHost);
      flag_count_ = (buffer.size + kFlagPitch - 1) / kFlagPitch;
    }
    memory_.push_back(is_flags ? &flags_ : &memory_of(buffer));
    if (is_mapped(buffer.kind)) mapped_.push_back(memory_.back());
  }
  for (const Port& port : executable_.outputs) {
    vkd_tensor& output = outputs_.emplace_back(port.tensor);
    if (port.is_number) {
      output.data = &port.number;
    } else {
      output.data = memory_[port.buffer]->data() + port.offset;
    }
  }

  const std::vector sets = make_descriptor_sets(device.context, pipelines);
  const VkDescriptorSet* next_set = sets.data();
  for (const Submission& submission : executable_.submissions) {
    commands_.push_back(lane.begin());
    record_submission(device.context.api(), commands_.back(), submission, pipelines, next_set);
  }
  executable_.submissions.clear();
}

std::vector<VkDescriptorSet> Recording::make_descriptor_sets(const Context& context,
                                                             const Pipelines& pipelines) {
  std::vector<const Layout*> layouts;
  std::vector<VkDescriptorSetLayout> set_layouts;
  std::vector<VkDescriptorBufferInfo> ranges;
  for (const Submission& submission : executable_.submissions) {
    for (const Stage& stage : submission) {
      for (const Dispatch& dispatch : stage) {
        layouts.push_back(pipelines[dispatch.pipeline].layout);
        set_layouts.push_back(layouts.back()->of_set.get());
        for (const auto& [buffer, offset, size] : dispatch.bindings) {
          ranges.push_back({memory_[buffer]->buffer(), memory_[buffer]->offset() + offset, size});
        }
      }
    }
  }
  if (layouts.empty()) return {};

  const DeviceApi& api = context.api();
  const VkDescriptorPoolSize room{VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, count_of(ranges)};
  const VkDescriptorPoolCreateInfo pool_info{
      VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO, nullptr, 0, count_of(layouts), 1, &room};
  descriptors_ = context.make(api.vkCreateDescriptorPool, api.vkDestroyDescriptorPool, &pool_info);
  const VkDescriptorSetAllocateInfo info{VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO, nullptr,
                                         descriptors_.get(), count_of(layouts), set_layouts.data()};
  std::vector<VkDescriptorSet> sets(layouts.size());
  api.vkAllocateDescriptorSets.checked(context.handle(), &info, sets.data());

  std::vector<VkWriteDescriptorSet> writes;
  writes.reserve(ranges.size());
  for (size_t at = 0; at < sets.size(); ++at) {
    for (const uint32_t slot : layouts[at]->slots) {
      writes.push_back({VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET, nullptr, sets[at], slot, 0, 1,
                        room.type, nullptr, &ranges[writes.size()]});
    }
  }
  api.vkUpdateDescriptorSets(context.handle(), count_of(writes), writes.data(), 0, nullptr);
  return sets;
}

void Recording::run(Span<vkd_tensor> inputs) {
  for (size_t at = 0; at < inputs.size(); ++at) {
    const Port& port = executable_.inputs[at];
    if (!port.is_number) copy_in(inputs[at], memory_[port.buffer]->data() + port.offset);
  }
  // Only a call that failed leaves any set.
  if (!std::exchange(are_flags_clear_, false) && flag_count_) {
    std::fill_n(flags_.data(), flags_.size(), 0);
  }
  for (const Allocation* memory : mapped_) memory->flush();
  lane_.execute(commands_);
  for (const Allocation* memory : mapped_) memory->invalidate();
  check_flags();
  read_numbers();
}

template <typename Number>
Number Recording::read(uint32_t buffer, uint64_t offset) const {
  Number number{};
  std::memcpy(&number, memory_[buffer]->data() + offset, sizeof number);
  return number;
}

// The results, and the sizes of results, that depend on data.
void Recording::read_numbers() {
  for (size_t at = 0; at < outputs_.size(); ++at) {
    Port& port = executable_.outputs[at];
    vkd_tensor& output = outputs_[at];
    if (port.is_computed && output.dtype == VKD_FLOAT64) {
      const double wide = read<float>(port.buffer, port.offset);
      std::memcpy(&port.number, &wide, sizeof wide);
    } else if (port.is_computed) {
      std::memcpy(&port.number, memory_[port.buffer]->data() + port.offset, output.bytes);
    }
    if (port.counts.empty()) continue;
    for (const auto& [axis, buffer, offset] : port.counts) {
      const int64_t bound = port.tensor.shape[axis];
      output.shape[axis] = std::clamp<int64_t>(read<int64_t>(buffer, offset), 0, bound);
    }
    output.bytes = byte_size(output).value_or(0);
  }
}

void Recording::check_flags() {
  for (size_t number = 0; number < flag_count_; ++number) {
    uint32_t flag = 0;
    std::memcpy(&flag, flags_.data() + number * kFlagPitch, sizeof flag);
    if (flag == 0) continue;
    const auto& messages = flag == kOverflowFlag ? executable_.overflows : executable_.faults;
    const size_t index = flag == kOverflowFlag ? number : flag - 1;
    if (index >= messages.size()) damaged("a shader reported a fault that has no message");
    fail(VKD_ERROR_INPUT, "The call failed: ", messages[index], ".");
  }
  are_flags_clear_ = true;
}

}  // namespace vkd
