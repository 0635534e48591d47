#pragma once

#include <cstdint>

namespace vkd {

constexpr uint64_t kBindingAlignment = 256;  // the most that any device asks of a binding's offset

}  // namespace vkd
