#include "npy.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>

#include "base/error.h"
#include "format/tensor.h"

namespace vkd::runner {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";
constexpr size_t kNpyLengthAt = 8;
constexpr std::array<std::pair<vkd_dtype, std::string_view>, 11> kNpyCodes = {{
    {VKD_UINT8, "'|u1'"},
    {VKD_INT8, "'|i1'"},
    {VKD_INT16, "'<i2'"},
    {VKD_INT32, "'<i4'"},
    {VKD_INT64, "'<i8'"},
    {VKD_FLOAT16, "'<f2'"},
    {VKD_FLOAT32, "'<f4'"},
    {VKD_FLOAT64, "'<f8'"},
    {VKD_COMPLEX64, "'<c8'"},
    {VKD_COMPLEX128, "'<c16'"},
    {VKD_BOOL, "'|b1'"},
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

}  // namespace

vkd_tensor read_npy(Bytes file, const std::string& path) {
  const auto require = [&](bool holds, const char* otherwise) {
    if (!holds) fail(VKD_ERROR_INPUT, "Cannot read ", path, ": ", otherwise, ".");
  };
  const std::string_view whole(reinterpret_cast<const char*>(file.data()), file.size());
  require(whole.size() >= 12 && whole.substr(0, kNpyMagic.size()) == kNpyMagic,
          "it is no .npy file");
  const size_t length_bytes = whole[kNpyMagic.size()] == 1 ? 2 : 4;
  uint32_t length = 0;
  std::memcpy(&length, &whole[kNpyLengthAt], length_bytes);
  const size_t start = kNpyLengthAt + length_bytes;
  require(fits(start, length, whole.size()), "it is cut short");
  const std::string_view header = whole.substr(start, length);
  const auto says = [&](const std::string& field) { return header.find(field) != header.npos; };

  const auto code = std::find_if(kNpyCodes.begin(), kNpyCodes.end(),
                                 [&](auto& each) { return says(text("'descr': ", each.second)); });
  require(code != kNpyCodes.end(), "no model takes its type of elements");
  require(says("'fortran_order': False"), "it is not row-major. Save np.ascontiguousarray of it");
  vkd_tensor tensor{code->first};
  const size_t open = header.find('('), close = header.find(')');
  require(open < close && close != header.npos &&
              parse_shape(header.substr(open + 1, close - open - 1), tensor),
          "its shape is damaged");
  tensor.data = file.data() + start + length;
  tensor.bytes = file.size() - start - length;
  require(byte_size(tensor) == tensor.bytes, "its length does not fit its shape");
  return tensor;
}

std::string npy_header(const vkd_tensor& tensor) {
  const auto code = std::find_if(kNpyCodes.begin(), kNpyCodes.end(),
                                 [&](auto& each) { return each.first == tensor.dtype; });
  std::string fields = text("{'descr': ", code->second, ", 'fortran_order': False, 'shape': (",
                            joined(shape_of(tensor)), tensor.rank == 1 ? "," : "", "), }");
  fields.append(63 - (kNpyLengthAt + 2 + fields.size()) % 64, ' ').push_back('\n');
  const std::string version_and_length = {1, 0, static_cast<char>(fields.size()),
                                          static_cast<char>(fields.size() >> 8)};
  return text(kNpyMagic, version_and_length, fields);
}

}  // namespace vkd::runner
