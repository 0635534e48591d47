// Bytes, together with whatever keeps them in memory.
#pragma once

#include <memory>

#include "base/span.h"

namespace vkd {

struct Contents {
  Bytes bytes;
  std::shared_ptr<const void> owner;  // null if someone else answers for them
};

// The same, or a copy if they do not start where any flatbuffer may.
Contents aligned(Contents contents);

}  // namespace vkd
