#include "values.h"

#include <executorch/runtime/core/exec_aten/util/tensor_util.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.h"
#include "format/tensor.h"

namespace vkd {
namespace {

using executorch::aten::Tensor;
using executorch::runtime::EValue;

bool is_row_major(const Tensor& tensor) {
  return std::is_sorted(tensor.dim_order().begin(), tensor.dim_order().end());
}

// Calls `visit` with the byte offsets of each element: in row-major order, and in the tensor.
template <typename Visit>
void for_each_offset(const Tensor& tensor, const Visit& visit) {
  const size_t width = tensor.element_size();
  for_each_element(
      tensor.sizes(), tensor.strides(), tensor.numel(),
      [&](size_t in_order, size_t strided) { visit(in_order * width, strided * width, width); });
}

uint8_t* elements_of(const Tensor& tensor) {
  if (tensor.nbytes() && !tensor.const_data_ptr()) {
    fail(VKD_ERROR_INPUT, "ExecuTorch has no memory for a tensor. Set it, or plan it.");
  }
  return tensor.mutable_data_ptr<uint8_t>();
}

template <typename T>
vkd_tensor number_in(std::vector<uint8_t>& scratch, vkd_dtype dtype, T number) {
  scratch.resize(sizeof number);
  std::memcpy(scratch.data(), &number, sizeof number);
  return {dtype, 0, {}, scratch.data(), sizeof number};
}

}  // namespace

vkd_tensor load_value(const EValue& value, std::vector<uint8_t>& scratch) {
  if (value.isInt()) return number_in(scratch, VKD_INT64, value.toInt());
  if (value.isDouble()) return number_in(scratch, VKD_FLOAT64, value.toDouble());
  if (value.isBool()) return number_in(scratch, VKD_BOOL, value.toBool());
  if (!value.isTensor() || value.toTensor().dim() > VKD_MAX_RANK)
    damaged("it calls a delegate wrongly");

  const Tensor& tensor = value.toTensor();
  const uint8_t* elements = elements_of(tensor);
  vkd_tensor loaded{static_cast<int32_t>(tensor.scalar_type()),
                    static_cast<uint32_t>(tensor.dim()),
                    {},
                    elements,
                    tensor.nbytes()};
  std::copy(tensor.sizes().begin(), tensor.sizes().end(), loaded.shape);
  if (is_row_major(tensor)) return loaded;
  scratch.resize(loaded.bytes);
  for_each_offset(tensor, [&](size_t in_order, size_t in_tensor, size_t width) {
    std::memcpy(&scratch[in_order], elements + in_tensor, width);
  });
  loaded.data = scratch.data();
  return loaded;
}

void store_number(const vkd_tensor& number, EValue& value) {
  int64_t integer = 0;
  double real = 0;
  std::memcpy(&integer, number.data, number.bytes);
  std::memcpy(&real, &integer, sizeof real);
  if (number.dtype == VKD_FLOAT64) {
    value = EValue(real);
  } else if (value.isDouble()) {
    value = EValue(static_cast<double>(integer));
  } else {
    value = number.dtype == VKD_BOOL ? EValue(integer != 0) : EValue(integer);
  }
}

void store_tensor(const vkd_tensor& tensor, EValue& value, std::vector<uint8_t>& room) {
  if (!value.isTensor() || static_cast<int32_t>(value.toTensor().scalar_type()) != tensor.dtype) {
    damaged("it has no place for a delegate's result of ", describe(tensor));
  }
  const Tensor& target = value.toTensor();
  std::array<executorch::aten::SizesType, VKD_MAX_RANK> sizes{};
  std::copy_n(tensor.shape, tensor.rank, sizes.begin());
  const executorch::aten::ArrayRef<executorch::aten::SizesType> shape(sizes.data(), tensor.rank);
  if (executorch::runtime::resize_tensor(target, shape) != executorch::runtime::Error::Ok ||
      target.nbytes() != tensor.bytes) {
    fail(VKD_ERROR_INPUT, "ExecuTorch planned no room for a result of ", describe(tensor),
         ". Export the model with a larger `max` in its `dynamic_shapes`.");
  }
  if (!target.const_data_ptr() || target.const_data_ptr() == room.data()) {
    room.resize(tensor.bytes);
    target.unsafeGetTensorImpl()->set_data(room.data());
  }
  uint8_t* elements = elements_of(target);
  const auto* source = static_cast<const uint8_t*>(tensor.data);
  if (is_row_major(target)) {
    std::copy_n(source, tensor.bytes, elements);
    return;
  }
  for_each_offset(target, [&](size_t in_order, size_t in_tensor, size_t width) {
    std::memcpy(elements + in_tensor, source + in_order, width);
  });
}

}  // namespace vkd
