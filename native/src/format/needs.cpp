#include "format/needs.h"

#include <algorithm>

namespace vkd {
namespace {

bool matches(const DeviceReport& device, const stored::Pattern& pattern) {
  const auto agrees = [](uint32_t wanted, uint32_t found) { return !wanted || wanted == found; };
  const uint32_t version_limit = pattern.driver_version_below();
  return agrees(pattern.vendor(), device.vendor) && agrees(pattern.driver(), device.driver) &&
         (!version_limit || device.driver_version < version_limit) &&
         device.name.rfind(string_of(pattern.name_prefix()), 0) == 0 &&
         agrees(pattern.is_software(), device.kind == DeviceKind::kSoftware) &&
         agrees(pattern.smallest_subgroup(), device.subgroups.smallest) &&
         agrees(pattern.can_require_full(), device.subgroups.can_require_full) &&
         agrees(pattern.has_fast_mixed_dot(), device.has_fast_mixed_dot);
}

bool holds(const DeviceReport& device, const stored::Condition& condition) {
  const auto matches_any = [&](const auto& patterns) {
    return std::any_of(patterns.begin(), patterns.end(),
                       [&](const stored::Pattern* each) { return matches(device, *each); });
  };
  const bool applies = all(condition.when()).empty() || matches_any(*condition.when());
  return !applies || matches_any(all(condition.needs()));
}

bool has_limits(const Features& offered, const stored::Needs& needs) {
  return offered.max_invocations >= needs.max_invocations() &&
         offered.max_shared_bytes >= needs.max_shared_bytes() &&
         offered.max_groups >= needs.max_groups() && offered.max_buffers >= needs.max_buffers() &&
         offered.max_binding_bytes >= needs.max_binding_bytes() &&
         offered.max_allocation_bytes >= needs.max_allocation_bytes();
}

bool has_subgroups(const Subgroups& offered, const stored::Needs& needs) {
  const uint64_t size = needs.subgroup_size();
  if (size == 0) return true;
  if (offered.size == 0 || !offered.can_require_size) return size == offered.size;
  return offered.smallest <= size && size <= offered.largest &&
         size * offered.most_per_group >= needs.max_invocations();
}

bool has_fragment(const std::vector<Fragment>& offered, const stored::Fragment* needed) {
  return !needed || std::count(offered.begin(), offered.end(),
                               Fragment(needed->m(), needed->n(), needed->k()));
}

}  // namespace

std::string objection_to(const DeviceReport& device, const stored::Needs& needs) {
  for (const auto* condition : all(needs.conditions())) {
    if (holds(device, *condition)) continue;
    const std::string_view reason = string_of(condition->reason());
    return std::string(reason.empty() ? "it is for other devices" : reason);
  }
  const Features& offered = device.features;
  if (!has_limits(offered, needs)) return "it needs higher limits";
  if (!has_subgroups(device.subgroups, needs)) {
    return text("it needs subgroups of ", needs.subgroup_size());
  }
  if (!has_fragment(offered.fragments, needs.fragment()) ||
      !has_fragment(offered.int8_fragments, needs.int8_fragment()) ||
      (needs.fragment_conversions() && !offered.fragment_conversions)) {
    return "it needs cooperative matrices of another kind";
  }
  if (needs.packed_dot() && !offered.packed_dot) return "it needs integer dot products";
  if (needs.float_controls() && !offered.float_controls) return "it needs float controls";
  if (needs.unified_memory() && !offered.unified_memory) return "it needs unified memory";
  if (needs.half_arithmetic() && !offered.half_arithmetic) return "it needs float16 arithmetic";
  return "";
}

}  // namespace vkd
