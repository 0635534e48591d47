// A logical device and its queue, and the ownership of what is made on it.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "vk/instance.h"

namespace vkd {

class Context;

// Destroys its object, unless the GPU may still be using that. The context must outlive it.
template <typename Handle>
class Owned {
 public:
  using Destroy = void(VKAPI_PTR*)(VkDevice, Handle, const VkAllocationCallbacks*);

  Owned() = default;
  Owned(const Context& context, Handle handle, Destroy destroy)
      : context_(&context), handle_(handle), destroy_(destroy) {}
  Owned(Owned&& other) noexcept { *this = std::move(other); }
  Owned& operator=(Owned&& other) noexcept {
    std::swap(context_, other.context_);
    std::swap(handle_, other.handle_);
    std::swap(destroy_, other.destroy_);
    return *this;
  }
  ~Owned();

  Handle get() const { return handle_; }

 private:
  const Context* context_ = nullptr;
  Handle handle_ = VK_NULL_HANDLE;
  Destroy destroy_ = nullptr;
};

class Context {
 public:
  Context(std::shared_ptr<Instance> instance, PhysicalDevice physical);
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  const DeviceApi& api() const { return api_; }
  VkDevice handle() const { return handle_; }
  const PhysicalDevice& physical() const { return physical_; }

  // `leading` is what `create` takes between the device and the allocator.
  template <typename Create, typename Handle, typename... Leading>
  Owned<Handle> make(
      const Create& create,
      const Function<void(VKAPI_PTR*)(VkDevice, Handle, const VkAllocationCallbacks*)>& destroy,
      Leading... leading) const {
    Handle made = VK_NULL_HANDLE;
    create.checked(handle_, leading..., nullptr, &made);
    return {*this, made, destroy.pointer};
  }

  // Comes before any use. Throws if the device is lost or belongs to a parent process.
  void check_usable() const;
  bool is_lost() const { return is_lost_; }

  // Whether what its owner has given up is really out of use.
  bool may_release() const;

  void submit(VkCommandBuffer commands, VkFence fence);
  void wait(VkFence fence);

  // After a failure: waits out whatever was submitted, or else gives the device up.
  void settle() noexcept;

 private:
  void check_queue(const char* function, VkResult result);

  std::shared_ptr<Instance> instance_;
  PhysicalDevice physical_;
  double time_limit_;  // in seconds
  int process_;
  DeviceApi api_;
  VkDevice handle_ = VK_NULL_HANDLE;
  VkQueue queue_ = VK_NULL_HANDLE;
  std::mutex queue_mutex_;
  std::atomic<bool> is_lost_ = false;
  std::atomic<bool> is_stuck_ = false;  // on work that may never end
};

template <typename Handle>
Owned<Handle>::~Owned() {
  if (context_ && context_->may_release()) destroy_(context_->handle(), handle_, nullptr);
}

}  // namespace vkd
