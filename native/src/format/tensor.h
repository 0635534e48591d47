// Element types and shapes.
#pragma once

#include <vkdelegate.h>

#include <optional>
#include <string>

#include "base/span.h"

namespace vkd {

struct ElementType {
  vkd_dtype dtype;
  const char* name;
  size_t bytes;
};

// Null for a number that is no type.
const ElementType* element_type(int32_t dtype);

// From the DType of our files, in which a number's FLOAT32 stands for a double.
vkd_dtype stored_dtype(uint32_t code, bool is_number);

inline Span<int64_t> shape_of(const vkd_tensor& tensor) { return {tensor.shape, tensor.rank}; }

// Nothing if the type or the shape is impossible.
std::optional<size_t> byte_size(const vkd_tensor& tensor);

// Such as "int64[1, 1..512]" and "float32[2, 3]".
std::string describe(const vkd_port& port);
std::string describe(const vkd_tensor& tensor);

}  // namespace vkd
