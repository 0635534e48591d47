// A file that is open on a device, run with no help from ExecuTorch.
#pragma once

#include <list>

#include "format/container.h"
#include "format/signature.h"
#include "runtime/delegate.h"

namespace vkd {

// Copies of a call's outputs.
struct Outputs {
  std::vector<vkd_tensor> tensors;
  std::vector<std::vector<uint8_t>> elements;
};

class Model {
 public:
  Model(Container file, const vkd_options& options);

  const vkd_model_info& info() const { return info_; }
  void run(std::string_view name, Span<vkd_tensor> inputs, Outputs& outputs);
  void reset_state();
  void seed(uint64_t seed);

 private:
  struct Method {
    Method(Program& program, const stored::Method& stored, const DataSource& source)
        : delegate(program, stored.delegate(), source), signature(stored, delegate.example()) {}

    Delegate delegate;
    Signature signature;
    std::vector<vkd_tensor> arguments;  // of the call at hand
  };

  Method& method(std::string_view name);

  Container file_;
  DataSource source_;
  Program program_;
  std::list<Method> methods_;
  std::vector<vkd_method> method_infos_;
  vkd_model_info info_{};
};

}  // namespace vkd
