#include "format/tensor.h"

#include <algorithm>
#include <array>
#include <vector>

#include "base/error.h"

namespace vkd {
namespace {

// In the order of our files' DType, less the packed ones, which no tensor has.
constexpr std::array<ElementType, 12> kElementTypes = {{
    {VKD_FLOAT32, "float32", 4},
    {VKD_FLOAT16, "float16", 2},
    {VKD_BFLOAT16, "bfloat16", 2},
    {VKD_INT64, "int64", 8},
    {VKD_INT32, "int32", 4},
    {VKD_INT16, "int16", 2},
    {VKD_INT8, "int8", 1},
    {VKD_UINT8, "uint8", 1},
    {VKD_BOOL, "bool", 1},
    {VKD_FLOAT64, "float64", 8},
    {VKD_COMPLEX64, "complex64", 8},
    {VKD_COMPLEX128, "complex128", 16},
}};
constexpr uint32_t kFirstPacked = 9, kPackedTypes = 2;

}  // namespace

const ElementType* element_type(int32_t dtype) {
  for (const ElementType& type : kElementTypes) {
    if (type.dtype == dtype) return &type;
  }
  return nullptr;
}

vkd_dtype stored_dtype(uint32_t code, bool is_number) {
  if (code - kFirstPacked < kPackedTypes || code >= kElementTypes.size() + kPackedTypes)
    damaged("it has a value of the unknown type ", code);
  if (code >= kFirstPacked) code -= kPackedTypes;
  const vkd_dtype dtype = kElementTypes[code].dtype;
  if (!is_number || dtype == VKD_INT64 || dtype == VKD_BOOL) return dtype;
  if (dtype != VKD_FLOAT32) damaged("it has a number of type ", kElementTypes[code].name);
  return VKD_FLOAT64;
}

std::optional<size_t> byte_size(const vkd_tensor& tensor) {
  const ElementType* type = element_type(tensor.dtype);
  if (!type || tensor.rank > VKD_MAX_RANK) return std::nullopt;
  size_t bytes = type->bytes;
  for (const int64_t size : shape_of(tensor)) {
    if (size < 0 || (bytes && static_cast<uint64_t>(size) > SIZE_MAX / bytes)) return std::nullopt;
    bytes *= static_cast<size_t>(size);
  }
  return bytes;
}

std::string describe(const vkd_port& port) {
  std::vector<std::string> sizes;
  for (size_t axis = 0; axis < port.rank; ++axis) {
    const int64_t least = port.least[axis], most = port.most[axis];
    sizes.push_back(least == most ? text(least) : text(least, "..", most));
  }
  return text(element_type(port.dtype)->name, "[", joined(sizes), "]");
}

std::string describe(const vkd_tensor& tensor) {
  const ElementType* type = element_type(tensor.dtype);
  const Span shape(tensor.shape, std::min<size_t>(tensor.rank, VKD_MAX_RANK));
  return text(type ? type->name : text("type ", tensor.dtype), "[", joined(shape), "]");
}

}  // namespace vkd
