// Command buffers that are recorded once and run any number of times.
#pragma once

#include <array>

#include "base/span.h"
#include "vk/context.h"

namespace vkd {

// One submission. What it writes is visible to the host and to every later submission.
class Commands {
 public:
  Commands(const Context& context, VkCommandPool pool);

  VkCommandBuffer get() const { return buffer_.get(); }
  void barrier() const;  // between dispatches
  void finish() const;

 private:
  struct Free {
    const Context* context;
    VkCommandPool pool;
    void operator()(VkCommandBuffer buffer) const;
  };

  const DeviceApi& api() const { return buffer_.get_deleter().context->api(); }

  std::unique_ptr<VkCommandBuffer_T, Free> buffer_;
};

// A way onto the device's queue, for one thread at a time.
class Lane {
 public:
  explicit Lane(Context& context);

  Commands begin() const { return {context_, pool_.get()}; }

  // Runs these in order. Even after a failure, none is still running.
  void execute(Span<Commands> submissions);

 private:
  void submit_and_wait(Span<Commands> submissions);

  Context& context_;
  Owned<VkCommandPool> pool_;
  std::array<Owned<VkFence>, 4> fences_;  // enough submissions to keep the GPU busy
};

}  // namespace vkd
