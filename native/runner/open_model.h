// The C API, with exceptions and destructors.
#pragma once

#include <vkdelegate.h>

#include "base/error.h"
#include "base/span.h"
#include "options.h"

namespace vkd::runner {

inline void succeed(vkd_status status) {
  if (status != VKD_OK) fail(status, vkd_last_error());
}

class OpenModel {
 public:
  explicit OpenModel(const Options& options) {
    const vkd_options chosen{options.device, options.target};
    succeed(vkd_open(options.model, options.data.data(), options.data.size(), &chosen, &model_));
  }
  ~OpenModel() {
    vkd_free_results(results_);
    vkd_close(model_);
  }
  OpenModel(const OpenModel&) = delete;
  OpenModel& operator=(const OpenModel&) = delete;

  const vkd_model_info& info() const { return *vkd_info(model_); }

  // Null if the file has no such method. One that only ExecuTorch can run is a failure: it is not
  // listed either, and nothing may stand in for it.
  const vkd_method* find(const char* method) {
    if (const vkd_method* found = vkd_find_method(model_, method)) return found;
    const vkd_status status = vkd_run(model_, method, nullptr, 0, &results_);
    if (status != VKD_ERROR_INPUT) succeed(status);
    return nullptr;
  }

  void seed(uint64_t seed) { succeed(vkd_seed(model_, seed)); }

  void run(const char* method, Span<vkd_tensor> inputs = {}) {
    succeed(vkd_run(model_, method, inputs.data(), inputs.size(), &results_));
  }
  const vkd_tensor& result(size_t index) const { return *vkd_result(results_, index); }

 private:
  vkd_model* model_ = nullptr;
  vkd_results* results_ = nullptr;
};

}  // namespace vkd::runner
