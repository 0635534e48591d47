// A Vulkan loader around the real one, which counts objects and fails when it is told to.
#pragma once

#include <atomic>

struct Faults {
  std::atomic<long> calls{0};        // of the functions that can fail
  std::atomic<long> failing{-1};     // which of those calls fails
  std::atomic<bool> is_loss{false};  // as a lost device where it can, or else for lack of memory
  std::atomic<bool> hangs{false};    // no fence is ever signalled
  std::atomic<const char*> failed{nullptr};
  std::atomic<long> objects{0};
  std::atomic<long> submissions{0};
};

[[gnu::visibility("default")]] Faults& faults();
