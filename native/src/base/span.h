// What C++20 calls std::span, for elements that are only read.
#pragma once

#include <cstddef>
#include <cstdint>

namespace vkd {

template <typename T>
class Span {
 public:
  Span() = default;
  Span(const T* data, size_t size) : data_(data), size_(size) {}
  template <typename Container, typename = typename Container::value_type>
  Span(const Container& items) : Span(items.data(), items.size()) {}

  const T* data() const { return data_; }
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }
  const T& operator[](size_t index) const { return data_[index]; }

 private:
  const T* data_ = nullptr;
  size_t size_ = 0;
};

using Bytes = Span<uint8_t>;

// Whether `size` bytes from `offset` lie within `total`, whatever a file says that they are.
constexpr bool fits(uint64_t offset, uint64_t size, uint64_t total) {
  return offset <= total && size <= total - offset;
}

}  // namespace vkd
