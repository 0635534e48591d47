// Element types and shapes.
#pragma once

#include <vkdelegate.h>

#include <array>
#include <optional>
#include <string>
#include <utility>

#include "base/span.h"

namespace vkd {

struct ElementType {
  vkd_dtype dtype;
  const char* name;
  size_t bytes;
};

// Null for a number that is no type.
const ElementType* element_type(int32_t dtype);

constexpr bool is_complex(int32_t dtype) {
  return dtype == VKD_COMPLEX64 || dtype == VKD_COMPLEX128;
}

// From the DType of our files, in which a number's FLOAT32 stands for a double.
vkd_dtype stored_dtype(uint32_t code, bool is_number);

inline Span<int64_t> shape_of(const vkd_tensor& tensor) { return {tensor.shape, tensor.rank}; }

// Nothing if the type or the shape is impossible.
std::optional<size_t> byte_size(const vkd_tensor& tensor);

// Calls `visit` with where each of `count` elements lies: in row-major order, and by `strides`.
template <typename Sizes, typename Strides, typename Visit>
void for_each_element(const Sizes& sizes, const Strides& strides, size_t count,
                      const Visit& visit) {
  std::array<int64_t, VKD_MAX_RANK> place{};
  for (size_t in_order = 0, strided = 0; in_order < count; ++in_order) {
    visit(in_order, strided);
    for (size_t axis = sizes.size(); axis-- > 0;) {
      strided += strides[axis];
      if (++place[axis] < sizes[axis]) break;
      strided -= strides[axis] * std::exchange(place[axis], 0);
    }
  }
}

// Such as "int64[1, 1..512]" and "float32[2, 3]".
std::string describe(const vkd_port& port);
std::string describe(const vkd_tensor& tensor);

}  // namespace vkd
