// Whether a device can run what was compiled for a target. What is known of vendors is in the file.
#pragma once

#include "format/library.h"

namespace vkd {

// Empty if it can.
std::string objection_to(const DeviceReport& device, const stored::Needs& needs);

}  // namespace vkd
