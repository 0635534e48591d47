// What a method takes and returns, and how that maps onto its delegate. It needs no device.
#pragma once

#include <vkdelegate.h>

#include <vector>

#include "format/executable.h"

namespace vkd {

class Signature {
 public:
  // One of the delegate's results, or one of the method's inputs.
  struct Origin {
    bool is_input;
    size_t index;
  };

  // `example` is any of the delegate's executables.
  Signature(const stored::Method& method, const Executable& example);

  // It points into this, and stays valid if this is moved.
  vkd_method info() const;

  // For each of the delegate's inputs, which of the method's it is.
  const std::vector<size_t>& arguments() const { return arguments_; }
  const std::vector<Origin>& origins() const { return origins_; }

  void check(Span<vkd_tensor> inputs) const;

 private:
  struct Tie {
    size_t input;
    stored::Tie size;
  };

  void check_ties(Span<vkd_tensor> inputs) const;
  void add_output(const stored::Parameter& parameter, Origin origin, const Executable& example);

  const char* name_;
  std::vector<vkd_port> inputs_;
  std::vector<vkd_port> outputs_;
  std::vector<size_t> arguments_;
  std::vector<Origin> origins_;
  std::vector<Tie> ties_;
};

}  // namespace vkd
