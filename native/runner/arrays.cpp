#include "arrays.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "base/error.h"
#include "base/system.h"
#include "format/tensor.h"
#include "npy.h"
#include "options.h"

namespace vkd::runner {
namespace {

namespace fs = std::filesystem;

bool is_raw(const std::string& path) {
  return has_suffix(path, ".bin") || has_suffix(path, ".raw");
}

size_t element_count(const vkd_tensor& tensor) {
  return tensor.bytes / vkd_dtype_size(tensor.dtype);
}

template <typename T>
T load(const void* elements, size_t index = 0) {
  T value;
  std::memcpy(&value, static_cast<const char*>(elements) + index * sizeof value, sizeof value);
  return value;
}

template <typename T>
Array number_array(vkd_dtype dtype, T number) {
  const auto owner = std::make_shared<T>(number);
  return {{dtype, 0, {}, owner.get(), sizeof number}, owner};
}

Array read_number(const std::string& word, const vkd_port& port) {
  if (word == "true" || word == "false") return number_array(VKD_BOOL, word == "true");
  char* end = nullptr;
  errno = 0;
  const bool is_real = port.dtype == VKD_FLOAT64 || port.dtype == VKD_FLOAT32;
  Array number = port.dtype == VKD_FLOAT32
                     ? number_array(VKD_FLOAT32, std::strtof(word.c_str(), &end))
                 : is_real ? number_array(VKD_FLOAT64, std::strtod(word.c_str(), &end))
                           : number_array<int64_t>(VKD_INT64, std::strtoll(word.c_str(), &end, 10));
  if (word.empty() || *end || errno) {
    fail(VKD_ERROR_INPUT, "'", word, "' is not a .npy, .bin or .raw file, or a number that input '",
         port.name, "' takes.");
  }
  return number;
}

// One size that may vary follows from the length.
vkd_tensor read_raw(Bytes file, const vkd_port& port) {
  vkd_tensor tensor{port.dtype, port.rank, {}, file.data(), file.size()};
  int64_t* open_size = nullptr;
  for (size_t axis = 0; axis < port.rank; ++axis) {
    const bool varies = port.least[axis] != port.most[axis];
    if (varies && open_size) {
      fail(VKD_ERROR_INPUT, "Several sizes of input '", port.name,
           "' vary. Give it as a .npy file.");
    }
    tensor.shape[axis] = varies ? 1 : port.least[axis];
    if (varies) open_size = &tensor.shape[axis];
  }
  const size_t step = byte_size(tensor).value_or(0);
  if (open_size && step) *open_size = static_cast<int64_t>(file.size() / step);
  return tensor;
}

template <typename T, typename Convert>
Array converted(vkd_tensor tensor, vkd_dtype dtype, const Convert& convert) {
  const auto owner = std::make_shared<std::vector<T>>(element_count(tensor));
  for (size_t at = 0; at < owner->size(); ++at) (*owner)[at] = convert(at);
  tensor.dtype = dtype;
  tensor.data = owner->data();
  tensor.bytes = owner->size() * sizeof(T);
  return {tensor, owner};
}

// To the nearest, ties to even.
Array narrowed_to_bfloat16(const vkd_tensor& floats) {
  return converted<uint16_t>(floats, VKD_BFLOAT16, [&](size_t at) {
    const auto bits = load<uint32_t>(floats.data, at);
    const bool is_nan = std::isnan(load<float>(floats.data, at));
    return static_cast<uint16_t>(is_nan ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  });
}

Array widened_from_bfloat16(const vkd_tensor& halves) {
  return converted<uint32_t>(halves, VKD_FLOAT32, [&](size_t at) {
    return uint32_t{load<uint16_t>(halves.data, at)} << 16;
  });
}

double from_float16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double sign = bits >> 15 ? -1 : 1;
  if (exponent == 31) return fraction ? NAN : sign * HUGE_VAL;
  return sign * (exponent ? std::ldexp(1024 + fraction, exponent - 25) : std::ldexp(fraction, -24));
}

// Of any type but int64. A complex number counts as two.
double element(const vkd_tensor& tensor, size_t index) {
  switch (tensor.dtype) {
    case VKD_COMPLEX128:
    case VKD_FLOAT64: return load<double>(tensor.data, index);
    case VKD_COMPLEX64:
    case VKD_FLOAT32: return load<float>(tensor.data, index);
    case VKD_FLOAT16: return from_float16(load<uint16_t>(tensor.data, index));
    case VKD_BFLOAT16: {
      const uint32_t bits = uint32_t{load<uint16_t>(tensor.data, index)} << 16;
      return load<float>(&bits);
    }
    case VKD_INT32: return load<int32_t>(tensor.data, index);
    case VKD_INT16: return load<int16_t>(tensor.data, index);
    case VKD_INT8: return load<int8_t>(tensor.data, index);
    default: return load<uint8_t>(tensor.data, index);
  }
}

}  // namespace

Array read_input(const std::string& word, const vkd_port& port) {
  if (!is_raw(word) && !has_suffix(word, ".npy")) return read_number(word, port);
  const Contents file = map_file(word);
  if (is_raw(word)) return {read_raw(file.bytes, port), file.owner};
  const Array array = read_npy(file, word);
  const bool must_narrow = array.tensor.dtype == VKD_FLOAT32 && port.dtype == VKD_BFLOAT16;
  return must_narrow ? narrowed_to_bfloat16(array.tensor) : array;
}

void check_output_path(const std::string& path) {
  if (!is_raw(path) && !has_suffix(path, ".npy")) {
    throw UsageError(text("-o takes a .npy, .bin or .raw file, not '", path, "'."));
  }
  std::error_code ignored;
  const fs::file_status status = fs::status(fs::u8path(path), ignored);
  if (fs::exists(status) && !fs::is_regular_file(status)) {
    fail(VKD_ERROR_INPUT, "Cannot write ", path, ": it is not a regular file.");
  }
}

void write_output(const std::string& path, const vkd_tensor& tensor) {
  const bool must_widen = !is_raw(path) && tensor.dtype == VKD_BFLOAT16;
  const Array array = must_widen ? widened_from_bfloat16(tensor) : Array{tensor};
  const std::string header = is_raw(path) ? "" : npy_header(array.tensor);
  std::error_code error;
  fs::path target = fs::u8path(path);
  if (fs::is_symlink(target, error))
    target = target.parent_path() / fs::read_symlink(target, error);
  const std::string draft = text(target.u8string(), ".", process_id());
  if (write_file(draft, {{reinterpret_cast<const uint8_t*>(header.data()), header.size()},
                         {static_cast<const uint8_t*>(array.tensor.data), array.tensor.bytes}})) {
    fs::rename(fs::u8path(draft), target, error);
  } else {
    error.assign(errno, std::generic_category());
  }
  if (!error) return;
  const std::string reason = error.message();
  fs::remove(fs::u8path(draft), error);
  fail(VKD_ERROR_INPUT, "Cannot write ", path, ": ", reason, ".");
}

std::string preview(const vkd_tensor& tensor) {
  constexpr size_t kShownElements = 6;
  std::vector<std::string> shown;
  for (size_t at = 0; at < std::min(element_count(tensor), kShownElements); ++at) {
    if (tensor.dtype == VKD_INT64) {
      shown.push_back(text(load<int64_t>(tensor.data, at)));
      continue;
    }
    std::array<char, 32> digits{};
    const int precision = tensor.dtype == VKD_INT32 ? 10 : 5;
    if (is_complex(tensor.dtype)) {
      std::snprintf(digits.data(), digits.size(), "%.5g%+.5gj", element(tensor, 2 * at),
                    element(tensor, 2 * at + 1));
    } else {
      std::snprintf(digits.data(), digits.size(), "%.*g", precision, element(tensor, at));
    }
    shown.emplace_back(digits.data());
  }
  if (element_count(tensor) > kShownElements) shown.emplace_back("...");
  return joined(shown, " ");
}

}  // namespace vkd::runner
