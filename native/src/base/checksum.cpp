#include "base/checksum.h"

#include <array>

namespace vkd {
namespace {

constexpr size_t kStride = 8;
using CrcTables = std::array<std::array<uint32_t, 256>, kStride>;

// Table n holds the remainder of each byte when n zeros follow it.
constexpr CrcTables kRemainders = [] {
  CrcTables tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t remainder = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) remainder = remainder >> 1 ^ (remainder & 1) * 0xEDB88320;
      table[byte] = remainder;
    }
  }
  return tables;
}();

}  // namespace

uint32_t crc32(Bytes bytes) {
  uint32_t crc = ~0U;
  size_t at = 0;
  for (; at + kStride <= bytes.size(); at += kStride) {
    const uint64_t carried = crc;
    crc = 0;
#pragma GCC unroll 8
    for (size_t lane = 0; lane < kStride; ++lane) {
      crc ^= kRemainders[kStride - 1 - lane][(bytes[at + lane] ^ carried >> 8 * lane) & 0xFF];
    }
  }
  for (; at < bytes.size(); ++at) crc = crc >> 8 ^ kRemainders[0][(bytes[at] ^ crc) & 0xFF];
  return ~crc;
}

}  // namespace vkd
