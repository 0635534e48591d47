// NumPy's .npy files.
#pragma once

#include <vkdelegate.h>

#include <string>

#include "base/span.h"

namespace vkd::runner {

// The result points into `file`.
vkd_tensor read_npy(Bytes file, const std::string& path);

// What comes before the elements. NumPy has no bfloat16.
std::string npy_header(const vkd_tensor& tensor);

}  // namespace vkd::runner
