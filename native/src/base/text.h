// Messages, without the weight of iostreams.
#pragma once

#include <string>
#include <string_view>
#include <type_traits>

namespace vkd {

// Strings and integers, end to end.
template <typename... Parts>
std::string text(const Parts&... parts) {
  std::string whole;
  const auto append = [&](const auto& part) {
    if constexpr (std::is_integral_v<std::decay_t<decltype(part)>>) {
      whole += std::to_string(part);
    } else {
      whole += part;
    }
  };
  (append(parts), ...);
  return whole;
}

template <typename Items, typename Describe>
std::string joined(const Items& items, std::string_view separator, const Describe& describe) {
  std::string whole;
  std::string_view before;
  for (const auto& item : items) {
    whole += text(before, describe(item));
    before = separator;
  }
  return whole;
}

template <typename Items>
std::string joined(const Items& items, std::string_view separator = ", ") {
  return joined(items, separator, [](const auto& item) { return item; });
}

// Hides control characters, so that a name from a file cannot drive a terminal.
constexpr char plain(char each) { return (each > 0 && each < ' ') || each == '\x7f' ? '?' : each; }

inline std::string plain(std::string line) {
  for (char& each : line) each = plain(each);
  return line;
}

}  // namespace vkd
