// An executable tied to actual memory, as command buffers that can run any number of times.
#pragma once

#include <functional>

#include "runtime/pipelines.h"
#include "vk/commands.h"
#include "vk/device.h"

namespace vkd {

class Recording {
 public:
  // It is asked, in order, for each buffer but the flags, which are the recording's own.
  using MemoryOf = std::function<const Allocation&(const Buffer&)>;

  Recording(Device& device, Lane& lane, const Pipelines& pipelines, Executable executable,
            const MemoryOf& memory_of);
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;

  // The inputs have exactly the ports' types and shapes.
  void run(Span<vkd_tensor> inputs);

  // What the last run gave, until any other uses the same memory.
  Span<vkd_tensor> outputs() const { return outputs_; }

 private:
  std::vector<VkDescriptorSet> make_descriptor_sets(const Context& context,
                                                    const Pipelines& pipelines);
  void check_flags();
  void read_numbers();

  template <typename Number>
  Number read(uint32_t buffer, uint64_t offset) const;

  Lane& lane_;
  Executable executable_;
  Allocation flags_;
  uint64_t flag_count_ = 0;
  bool are_flags_clear_ = false;
  std::vector<const Allocation*> memory_;  // of each buffer
  std::vector<const Allocation*> mapped_;
  std::vector<vkd_tensor> outputs_;
  Owned<VkDescriptorPool> descriptors_;
  std::vector<Commands> commands_;
};

}  // namespace vkd
