#include "vk/context.h"

#include <chrono>
#include <cmath>
#include <cstdlib>

#include "base/error.h"
#include "base/system.h"

namespace vkd {
namespace {

constexpr double kBlockSeconds = 0.05;

// A blocking wait wakes up to 0.2 ms late, so short work is polled for. That takes a whole core,
// with which all but a discrete GPU share their power.
std::chrono::milliseconds poll_time_of(DeviceKind kind) {
  if (kind == DeviceKind::kSoftware) return {};
  return std::chrono::milliseconds(kind == DeviceKind::kDiscrete ? 6 : 1);
}

double time_limit_of(DeviceKind kind) {
  const std::string given = environment("VKDELEGATE_TIMEOUT");
  if (given.empty()) return kind == DeviceKind::kSoftware ? 600 : 60;
  char* end = nullptr;
  const double seconds = std::strtod(given.c_str(), &end);
  if (*end || !(seconds >= 0)) {
    fail(VKD_ERROR_DEVICE, "VKDELEGATE_TIMEOUT is '", given,
         "'; set it to seconds, or to 0 for no limit.");
  }
  return seconds > 0 ? seconds : HUGE_VAL;
}

}  // namespace

Context::Context(std::shared_ptr<Instance> instance, PhysicalDevice physical)
    : instance_(std::move(instance)),
      physical_(std::move(physical)),
      time_limit_(time_limit_of(physical_.report.kind)),
      process_(process_id()) {
  handle_ = create_device(instance_->api(), physical_);
  api_.load(instance_->api().vkGetDeviceProcAddr.pointer, handle_);
  api_.vkGetDeviceQueue(handle_, physical_.queue_family, 0, &queue_);
}

Context::~Context() {
  if (may_release()) {
    api_.vkDestroyDevice(handle_, nullptr);
  } else {
    instance_->abandon();
  }
}

void Context::check_usable() const {
  if (process_ != process_id()) {
    fail(VKD_ERROR_DEVICE,
         "This process was forked from one that was using Vulkan, and drivers do not survive "
         "that. Fork before opening a model.");
  }
  if (is_lost_) {
    fail(VKD_ERROR_DEVICE_LOST, physical_.report.name,
         " was lost. Close the model and open it again.");
  }
}

bool Context::may_release() const { return !is_stuck_ && process_ == process_id(); }

void Context::submit(VkCommandBuffer commands, VkFence fence) {
  VkSubmitInfo info{VK_STRUCTURE_TYPE_SUBMIT_INFO};
  info.commandBufferCount = 1;
  info.pCommandBuffers = &commands;
  const std::lock_guard lock(queue_mutex_);
  check_queue(api_.vkQueueSubmit.name, api_.vkQueueSubmit(queue_, 1, &info, fence));
}

void Context::wait(VkFence fence) {
  using Clock = std::chrono::steady_clock;
  VkResult result = VK_NOT_READY;
  const auto deadline = Clock::now() + poll_time_of(physical_.report.kind);
  while (result > 0 && Clock::now() < deadline) result = api_.vkGetFenceStatus(handle_, fence);
  // Waits are counted, not timed, so that a process that was suspended is not overdue.
  for (uint64_t waits = 0; result > 0; ++waits) {
    if (static_cast<double>(waits) * kBlockSeconds >= time_limit_) {
      is_lost_ = is_stuck_ = true;
      fail(VKD_ERROR_DEVICE_LOST, physical_.report.name,
           " did not finish in time. If it is only slow, raise VKDELEGATE_TIMEOUT.");
    }
    result = api_.vkWaitForFences(handle_, 1, &fence, VK_TRUE, uint64_t(kBlockSeconds * 1e9));
  }
  check_queue(api_.vkWaitForFences.name, result);
}

void Context::check_queue(const char* function, VkResult result) {
  if (result == VK_ERROR_DEVICE_LOST) {
    is_lost_ = true;
    check_usable();
  }
  check(function, result);
}

void Context::settle() noexcept {
  if (is_stuck_) return;
  const std::lock_guard lock(queue_mutex_);
  const VkResult result = api_.vkQueueWaitIdle(queue_);  // which ends on a lost device too
  if (result != VK_SUCCESS) is_lost_ = true;
  if (result != VK_SUCCESS && result != VK_ERROR_DEVICE_LOST) is_stuck_ = true;
}

}  // namespace vkd
