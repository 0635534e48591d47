#pragma once

#include "base/span.h"

namespace vkd {

// zlib's CRC-32.
uint32_t crc32(Bytes bytes);

}  // namespace vkd
