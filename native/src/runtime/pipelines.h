// Compiles a library's pipelines as they are needed, and keeps them in memory and on disk.
#pragma once

#include <map>
#include <vector>

#include "format/executable.h"
#include "vk/context.h"
#include "vk/disk_cache.h"

namespace vkd {

struct Layout {
  std::vector<uint32_t> slots;
  Owned<VkDescriptorSetLayout> of_set;
  Owned<VkPipelineLayout> of_pipeline;
};

struct Pipeline {
  const Layout* layout = nullptr;
  Owned<VkPipeline> handle;
};

class Pipelines {
 public:
  Pipelines(const Context& context, const Library& library, const std::string& cache_folder);

  // Compiles those that are missing, side by side.
  void require(const std::vector<const Executable*>& executables);

  const Pipeline& operator[](uint32_t index) const { return pipelines_[index]; }

 private:
  const Layout& layout_for(Span<uint32_t> slots);
  void compile(uint32_t index);
  void open_cache();
  void save_cache();

  const Context& context_;
  const Library& library_;
  CacheFile file_;
  Owned<VkPipelineCache> cache_;
  size_t saved_bytes_ = 0;
  std::map<std::vector<uint32_t>, Layout> layouts_;
  std::vector<Pipeline> pipelines_;
};

}  // namespace vkd
