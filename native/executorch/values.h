// Between ExecuTorch's values and our row-major tensors.
#pragma once

#include <executorch/runtime/core/evalue.h>
#include <vkdelegate.h>

#include <vector>

namespace vkd {

// The result points into `value` or into `scratch`.
vkd_tensor load_value(const executorch::runtime::EValue& value, std::vector<uint8_t>& scratch);

void store_number(const vkd_tensor& number, executorch::runtime::EValue& value);

// A result that has no memory, planned or set, is given `room`.
void store_tensor(const vkd_tensor& tensor, executorch::runtime::EValue& value,
                  std::vector<uint8_t>& room);

}  // namespace vkd
