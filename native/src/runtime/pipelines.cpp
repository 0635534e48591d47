#include "runtime/pipelines.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <set>
#include <thread>

namespace vkd {
namespace {

// Calls `work` with each of `items`, on as many threads as there are cores.
template <typename Work>
void side_by_side(const std::vector<uint32_t>& items, const Work& work) {
  std::atomic<size_t> next = 0;
  const auto drain = [&] {
    for (size_t at = next++; at < items.size(); at = next++) work(items[at]);
  };
  const size_t threads = std::min<size_t>(items.size(), std::thread::hardware_concurrency());
  std::vector<std::future<void>> helpers;  // destroying one waits for it
  while (helpers.size() + 1 < threads) helpers.push_back(std::async(drain));
  drain();
  for (auto& helper : helpers) helper.get();
}

}  // namespace

Pipelines::Pipelines(const Context& context, const Library& library,
                     const std::string& cache_folder)
    : context_(context),
      library_(library),
      file_(cache_folder, context.physical().cache_id, library.identity()),
      pipelines_(all(library->pipelines()).size()) {}

void Pipelines::require(const std::vector<const Executable*>& executables) {
  std::set<uint32_t> missing;
  for (const Executable* executable : executables) {
    for (const Submission& submission : executable->submissions) {
      for (const Stage& stage : submission) {
        for (const Dispatch& dispatch : stage) {
          if (!pipelines_[dispatch.pipeline].handle.get()) missing.insert(dispatch.pipeline);
        }
      }
    }
  }
  if (missing.empty()) return;
  if (!cache_.get()) open_cache();
  for (const uint32_t index : missing) {
    pipelines_[index].layout = &layout_for(numbers(library_->pipelines()->Get(index)->slots()));
  }
  side_by_side({missing.begin(), missing.end()}, [this](uint32_t index) { compile(index); });
  save_cache();
}

const Layout& Pipelines::layout_for(Span<uint32_t> slots) {
  Layout layout{{slots.begin(), slots.end()}};
  if (const auto found = layouts_.find(layout.slots); found != layouts_.end()) return found->second;

  const DeviceApi& api = context_.api();
  std::vector<VkDescriptorSetLayoutBinding> bindings;
  for (const uint32_t slot : slots) {
    bindings.push_back({slot, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT});
  }
  const VkDescriptorSetLayoutCreateInfo set_info{
      VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO, nullptr, 0, count_of(bindings),
      bindings.data()};
  layout.of_set =
      context_.make(api.vkCreateDescriptorSetLayout, api.vkDestroyDescriptorSetLayout, &set_info);
  VkDescriptorSetLayout of_set = layout.of_set.get();
  const VkPushConstantRange pushed{VK_SHADER_STAGE_COMPUTE_BIT, 0, kPushConstantBytes};
  const VkPipelineLayoutCreateInfo info{
      VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO, nullptr, 0, 1, &of_set, 1, &pushed};
  layout.of_pipeline =
      context_.make(api.vkCreatePipelineLayout, api.vkDestroyPipelineLayout, &info);
  Layout& kept = layouts_[layout.slots];
  return kept = std::move(layout);
}

void Pipelines::compile(uint32_t index) {
  const DeviceApi& api = context_.api();
  const stored::Pipeline& stored = *library_->pipelines()->Get(index);
  const Span code = numbers(library_->modules()->Get(stored.module_())->spirv());
  const VkShaderModuleCreateInfo module_info{VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, nullptr,
                                             0, code.size() * sizeof(uint32_t), code.data()};
  const Owned shader =
      context_.make(api.vkCreateShaderModule, api.vkDestroyShaderModule, &module_info);

  std::vector<VkSpecializationMapEntry> entries;
  std::vector<uint32_t> values;
  for (const stored::Constant* constant : all(stored.constants())) {
    entries.push_back({constant->id(), 4 * count_of(values), 4});
    values.push_back(constant->value());
  }
  const VkSpecializationInfo constants{count_of(entries), entries.data(), 4 * values.size(),
                                       values.data()};

  VkComputePipelineCreateInfo info{VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO};
  if (stored.is_sliced()) info.flags = VK_PIPELINE_CREATE_DISPATCH_BASE_BIT;
  info.layout = pipelines_[index].layout->of_pipeline.get();
  info.stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO};
  info.stage.stage = VK_SHADER_STAGE_COMPUTE_BIT;
  info.stage.module = shader.get();
  info.stage.pName = "main";
  info.stage.pSpecializationInfo = &constants;
  const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo subgroup{
      VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO, nullptr,
      stored.subgroup_size()};
  const Subgroups& offered = context_.physical().report.subgroups;
  if (stored.subgroup_size() && offered.can_require_size) info.stage.pNext = &subgroup;
  if (stored.subgroup_size() && offered.can_require_full) {
    info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
  }
  pipelines_[index].handle =
      context_.make(api.vkCreateComputePipelines, api.vkDestroyPipeline, cache_.get(), 1, &info);
}

void Pipelines::open_cache() {
  const DeviceApi& api = context_.api();
  const Contents saved = file_.read();
  const VkPipelineCacheCreateInfo info{VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO, nullptr, 0,
                                       saved.bytes.size(), saved.bytes.data()};
  cache_ = context_.make(api.vkCreatePipelineCache, api.vkDestroyPipelineCache, &info);
  saved_bytes_ = saved.bytes.size();
}

// Now, and not at the end, since an app is often killed and seldom closed.
void Pipelines::save_cache() {
  const auto& get_data = context_.api().vkGetPipelineCacheData;
  size_t size = 0;
  get_data.checked(context_.handle(), cache_.get(), &size, nullptr);
  if (size == saved_bytes_) return;
  std::vector<uint8_t> data(size);
  get_data.checked(context_.handle(), cache_.get(), &size, data.data());
  file_.write({data.data(), size});
  saved_bytes_ = size;
}

}  // namespace vkd
