// What a driver says of its device. It mirrors vkdelegate/format/device_report.py.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace vkd {

// In order of preference.
enum class DeviceKind : uint8_t { kDiscrete, kIntegrated, kVirtual, kOther, kSoftware };

// The m, n and k of a cooperative-matrix product.
using Fragment = std::tuple<uint32_t, uint32_t, uint32_t>;

struct Features {
  uint32_t max_invocations = 0;
  uint32_t max_shared_bytes = 0;
  uint32_t max_groups = 0;
  uint32_t max_buffers = 0;
  uint64_t max_binding_bytes = 0;
  uint64_t max_allocation_bytes = 0;
  std::vector<Fragment> fragments;  // all that shaders can use, the largest first
  std::vector<Fragment> int8_fragments;
  bool fragment_conversions = false;
  bool packed_dot = false;
  bool float_controls = false;
  bool unified_memory = false;
  bool half_arithmetic = false;
};

struct Subgroups {
  uint32_t size = 0;  // what a pipeline gets unasked; 0 if compute shaders cannot shuffle and vote
  uint32_t smallest = 0;
  uint32_t largest = 0;
  bool can_require_full = false;
  bool can_require_size = false;
  uint32_t most_per_group = 0;
};

struct DeviceReport {
  std::string name;
  DeviceKind kind = DeviceKind::kOther;
  uint32_t vendor = 0;
  uint32_t driver = 0;
  uint32_t driver_version = 0;
  Features features;
  Subgroups subgroups;
  uint32_t cores = 0;
  bool has_fast_mixed_dot = false;
};

std::string to_json(const DeviceReport& report);

}  // namespace vkd
