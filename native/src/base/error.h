// Inside the library a failure is an exception. `status_of` stops it at the edge.
#pragma once

#include <vkdelegate.h>

#include <stdexcept>
#include <string>

#include "base/text.h"

namespace vkd {

class Error : public std::runtime_error {
 public:
  Error(vkd_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  vkd_status status() const { return status_; }

 private:
  vkd_status status_;
};

template <typename... Parts>
[[noreturn]] void fail(vkd_status status, const Parts&... parts) {
  throw Error(status, text(parts...));
}

template <typename... Parts>
[[noreturn]] void damaged(const Parts&... cause) {
  fail(VKD_ERROR_FORMAT, "The file is damaged: ", cause..., ". Copy or export it again.");
}

// Makes the exception that is being handled this thread's last error.
vkd_status record_failure() noexcept;
const char* last_error() noexcept;

template <typename Work>
vkd_status status_of(const Work& work) noexcept {
  try {
    work();
    return VKD_OK;
  } catch (...) {
    return record_failure();
  }
}

}  // namespace vkd
