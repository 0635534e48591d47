// NumPy's .npy files.
#pragma once

#include <string>

#include "arrays.h"
#include "base/contents.h"

namespace vkd::runner {

// The result is row-major and little-endian, whichever way the file has it.
Array read_npy(const Contents& file, const std::string& path);

// What comes before the elements. NumPy has no bfloat16.
std::string npy_header(const vkd_tensor& tensor);

}  // namespace vkd::runner
