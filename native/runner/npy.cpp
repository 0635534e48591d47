#include "npy.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <optional>
#include <vector>

#include "base/error.h"
#include "format/tensor.h"

namespace vkd::runner {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";
constexpr size_t kNpyLengthAt = 8;
constexpr std::array<std::pair<vkd_dtype, std::string_view>, 11> kNpyCodes = {{
    {VKD_UINT8, "u1"},
    {VKD_INT8, "i1"},
    {VKD_INT16, "i2"},
    {VKD_INT32, "i4"},
    {VKD_INT64, "i8"},
    {VKD_FLOAT16, "f2"},
    {VKD_FLOAT32, "f4"},
    {VKD_FLOAT64, "f8"},
    {VKD_COMPLEX64, "c8"},
    {VKD_COMPLEX128, "c16"},
    {VKD_BOOL, "b1"},
}};

// False if this is not the inside of a tuple of sizes.
bool parse_shape(std::string_view sizes, vkd_tensor& tensor) {
  for (size_t at = 0; (at = sizes.find_first_not_of(", ", at)) != std::string_view::npos;) {
    if (tensor.rank == VKD_MAX_RANK) return false;
    const auto [end, error] =
        std::from_chars(&sizes[at], sizes.data() + sizes.size(), tensor.shape[tensor.rank++]);
    if (error != std::errc()) return false;
    at = end - sizes.data();
  }
  return true;
}

// The header from this key's value on. Empty if it has no such key.
std::string_view value_of(std::string_view header, const char* key) {
  const size_t colon = header.find(':', header.find(text("'", key, "'")));
  return header.substr(std::min(header.find_first_not_of(": ", colon), header.size()));
}

// Nothing unless `value` starts with `open`, and has a `close` after that.
std::optional<std::string_view> enclosed(std::string_view value, char open, char close) {
  const size_t end = value.find(close, 1);
  if (end == std::string_view::npos || value.front() != open) return std::nullopt;
  return value.substr(1, end - 1);
}

Array rearranged(vkd_tensor tensor, bool is_column_major, bool is_big_endian) {
  const auto* first = static_cast<const uint8_t*>(tensor.data);
  const auto owner = std::make_shared<std::vector<uint8_t>>(first, first + tensor.bytes);
  uint8_t* elements = owner->data();
  const size_t width = vkd_dtype_size(tensor.dtype);
  if (is_column_major) {
    std::vector<size_t> strides = {1};
    for (const size_t size : shape_of(tensor)) strides.push_back(strides.back() * size);
    for_each_element(shape_of(tensor), strides, tensor.bytes / width, [&](size_t to, size_t from) {
      std::memcpy(elements + to * width, first + from * width, width);
    });
  }
  const size_t part = is_complex(tensor.dtype) ? width / 2 : width;
  for (size_t at = 0; is_big_endian && at < tensor.bytes; at += part) {
    std::reverse(elements + at, elements + at + part);
  }
  tensor.data = elements;
  return {tensor, owner};
}

}  // namespace

Array read_npy(const Contents& file, const std::string& path) {
  const auto require = [&](bool holds, const auto&... otherwise) {
    if (!holds) fail(VKD_ERROR_INPUT, "Cannot read ", path, ": ", otherwise..., ".");
  };
  const std::string_view whole(reinterpret_cast<const char*>(file.bytes.data()), file.bytes.size());
  require(whole.size() >= 12 && whole.substr(0, kNpyMagic.size()) == kNpyMagic,
          "it is no .npy file");
  const size_t length_bytes = whole[kNpyMagic.size()] == 1 ? 2 : 4;
  uint32_t length = 0;
  std::memcpy(&length, &whole[kNpyLengthAt], length_bytes);
  const size_t start = kNpyLengthAt + length_bytes;
  require(fits(start, length, whole.size()), "it is cut short");
  const std::string_view header = whole.substr(start, length);

  // Such as "<f4": the order of the bytes, and then the code.
  const std::string_view type = enclosed(value_of(header, "descr"), '\'', '\'').value_or("");
  require(!type.empty(), "its elements are not plain numbers");
  const auto code = std::find_if(kNpyCodes.begin(), kNpyCodes.end(),
                                 [&](auto& each) { return each.second == type.substr(1); });
  require(code != kNpyCodes.end(), "no model takes NumPy's type '", type,
          "'. Save it as the input's type, and bfloat16 as float32");
  vkd_tensor tensor{code->first};
  const std::string_view order = value_of(header, "fortran_order");
  const bool is_column_major = order.rfind("True", 0) == 0, is_big_endian = type.front() == '>';
  const auto sizes = enclosed(value_of(header, "shape"), '(', ')');
  require((is_column_major || order.rfind("False", 0) == 0) && sizes && parse_shape(*sizes, tensor),
          "its header is damaged");
  tensor.data = file.bytes.data() + start + length;
  tensor.bytes = whole.size() - start - length;
  require(byte_size(tensor) == tensor.bytes, "its length does not fit its shape");
  if (is_column_major || is_big_endian) return rearranged(tensor, is_column_major, is_big_endian);
  return {tensor, file.owner};
}

std::string npy_header(const vkd_tensor& tensor) {
  const auto code = std::find_if(kNpyCodes.begin(), kNpyCodes.end(),
                                 [&](auto& each) { return each.first == tensor.dtype; });
  const char* order = vkd_dtype_size(tensor.dtype) == 1 ? "|" : "<";
  std::string fields =
      text("{'descr': '", order, code->second, "', 'fortran_order': False, 'shape': (",
           joined(shape_of(tensor)), tensor.rank == 1 ? "," : "", "), }");
  fields.append(63 - (kNpyLengthAt + 2 + fields.size()) % 64, ' ').push_back('\n');
  const std::string version_and_length = {1, 0, static_cast<char>(fields.size()),
                                          static_cast<char>(fields.size() >> 8)};
  return text(kNpyMagic, version_and_length, fields);
}

}  // namespace vkd::runner
