#include "base/contents.h"

#include <cstring>
#include <vector>

namespace vkd {

Contents aligned(Contents contents) {
  struct alignas(16) Unit {
    uint8_t first;
  };
  const Bytes bytes = contents.bytes;
  if (bytes.empty() || reinterpret_cast<uintptr_t>(bytes.data()) % sizeof(Unit) == 0) {
    return contents;
  }
  auto copy = std::make_shared<std::vector<Unit>>(bytes.size() / sizeof(Unit) + 1);
  std::memcpy(copy->data(), bytes.data(), bytes.size());
  return {{reinterpret_cast<const uint8_t*>(copy->data()), bytes.size()}, copy};
}

}  // namespace vkd
