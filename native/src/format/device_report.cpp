#include "format/device_report.h"

#include <array>

#include "base/text.h"

namespace vkd {
namespace {

struct Field {
  Field(const char* key, const std::string& json)
      : line(text('"' + std::string(key), "\": ", json)) {}
  Field(const char* key, bool flag) : Field(key, std::string(flag ? "true" : "false")) {}
  Field(const char* key, uint64_t number) : Field(key, text(number)) {}
  Field(const char* key, uint32_t number) : Field(key, text(number)) {}

  std::string line;
};

std::string json_object(const std::string& indent, std::initializer_list<Field> fields) {
  const auto indented = [&](const Field& field) { return text(indent, "  ", field.line); };
  return text("{\n", joined(fields, ",\n", indented), "\n", indent, "}");
}

std::string json_string(std::string_view characters) {
  std::string json = "\"";
  for (const char each : characters) {
    if (each == '"' || each == '\\') json += '\\';
    json += static_cast<unsigned char>(each) < ' ' ? ' ' : each;
  }
  return json + '"';
}

std::string json_of_largest(const std::vector<Fragment>& fragments) {
  if (fragments.empty()) return "null";
  const auto [m, n, k] = fragments.front();
  return json_object("    ", {{"m", m}, {"n", n}, {"k", k}});
}

}  // namespace

std::string to_json(const DeviceReport& report) {
  constexpr std::array kKinds = {"discrete", "integrated", "virtual", "other", "software"};
  const Features& offered = report.features;
  const auto features =
      json_object("  ", {
                            {"max_invocations", offered.max_invocations},
                            {"max_shared_bytes", offered.max_shared_bytes},
                            {"max_groups", offered.max_groups},
                            {"max_buffers", offered.max_buffers},
                            {"max_binding_bytes", offered.max_binding_bytes},
                            {"max_allocation_bytes", offered.max_allocation_bytes},
                            {"fragment", json_of_largest(offered.fragments)},
                            {"fragment_conversions", offered.fragment_conversions},
                            {"int8_fragment", json_of_largest(offered.int8_fragments)},
                            {"packed_dot", offered.packed_dot},
                            {"float_controls", offered.float_controls},
                            {"unified_memory", offered.unified_memory},
                            {"half_arithmetic", offered.half_arithmetic},
                        });
  const auto subgroups =
      json_object("  ", {
                            {"size", report.subgroups.size},
                            {"smallest", report.subgroups.smallest},
                            {"largest", report.subgroups.largest},
                            {"can_require_full", report.subgroups.can_require_full},
                            {"can_require_size", report.subgroups.can_require_size},
                            {"most_per_group", report.subgroups.most_per_group},
                        });
  return json_object("", {
                             {"name", json_string(report.name)},
                             {"kind", json_string(kKinds.at(static_cast<size_t>(report.kind)))},
                             {"vendor", report.vendor},
                             {"driver", report.driver},
                             {"driver_version", report.driver_version},
                             {"features", features},
                             {"subgroups", subgroups},
                             {"cores", report.cores},
                             {"has_fast_mixed_dot", report.has_fast_mixed_dot},
                         });
}

}  // namespace vkd
