#include "format/signature.h"

#include <algorithm>

#include "format/tensor.h"

namespace vkd {
namespace {

[[noreturn]] void mismatch() { damaged("a method's inputs and outputs do not match its delegate"); }

vkd_port port_of(const stored::Parameter& parameter) {
  const Span least = numbers(parameter.least());
  const Span most = numbers(parameter.most());
  if (least.size() != most.size() || least.size() > VKD_MAX_RANK) mismatch();
  vkd_port port{string_of(parameter.name()).data(),
                stored_dtype(static_cast<uint32_t>(parameter.dtype()), parameter.is_number()),
                static_cast<uint32_t>(least.size())};
  std::copy(least.begin(), least.end(), port.least);
  std::copy(most.begin(), most.end(), port.most);
  return port;
}

bool admits(const vkd_port& port, const vkd_tensor& tensor) {
  if (tensor.dtype != port.dtype || tensor.rank != port.rank) return false;
  for (size_t axis = 0; axis < port.rank; ++axis) {
    if (tensor.shape[axis] < port.least[axis] || tensor.shape[axis] > port.most[axis]) return false;
  }
  return true;
}

}  // namespace

Signature::Signature(const stored::Method& method, const Executable& example)
    : name_(string_of(method.name()).data()), arguments_(example.inputs.size(), SIZE_MAX) {
  for (const auto* input : all(method.inputs())) {
    if (input->port() >= 0) {
      if (static_cast<size_t>(input->port()) >= arguments_.size()) mismatch();
      arguments_[input->port()] = inputs_.size();
    }
    const vkd_port& port = inputs_.emplace_back(port_of(*input));
    for (const stored::Tie* size : all(input->ties())) {
      if (size->axis() >= port.rank || size->step() == 0) mismatch();
      ties_.push_back({inputs_.size() - 1, *size});
    }
  }
  if (std::count(arguments_.begin(), arguments_.end(), SIZE_MAX)) mismatch();

  for (const auto* output : all(method.outputs())) {
    const bool is_input = output->port() < 0;
    const int index = is_input ? output->source() : output->port();
    add_output(*output, {is_input, static_cast<size_t>(index)}, example);
  }
  for (const auto* input : all(method.inputs())) {
    if (input->source() < 0) continue;
    add_output(*input, {false, static_cast<size_t>(input->source())}, example);
  }
}

void Signature::add_output(const stored::Parameter& parameter, Origin origin,
                           const Executable& example) {
  if (origin.index >= (origin.is_input ? inputs_.size() : example.outputs.size())) mismatch();
  outputs_.push_back(port_of(parameter));
  origins_.push_back(origin);
}

vkd_method Signature::info() const {
  return {name_, inputs_.data(), inputs_.size(), outputs_.data(), outputs_.size()};
}

void Signature::check(Span<vkd_tensor> inputs) const {
  if (inputs.size() != inputs_.size()) {
    const auto label = [](const vkd_port& port) { return text(port.name, ": ", describe(port)); };
    fail(VKD_ERROR_INPUT, "The call has ", inputs.size(), " inputs, but the model takes ", name_,
         "(", joined(inputs_, ", ", label), ").");
  }
  for (size_t index = 0; index < inputs.size(); ++index) {
    const vkd_tensor& given = inputs[index];
    const vkd_port& port = inputs_[index];
    if (!admits(port, given)) {
      fail(VKD_ERROR_INPUT, "Input '", port.name, "' must be ", describe(port), ", but is ",
           describe(given), ".");
    }
    if (byte_size(given) != given.bytes || (given.bytes && !given.data)) {
      fail(VKD_ERROR_INPUT, "Input '", port.name, "' has ", given.data ? given.bytes : 0,
           " bytes, which are not those of ", describe(given), ".");
    }
  }
  check_ties(inputs);
}

// Unsigned, since the bounds are whatever the file says.
void Signature::check_ties(Span<vkd_tensor> inputs) const {
  const auto least = [&](const Tie& tie) -> uint64_t {
    return inputs_[tie.input].least[tie.size.axis()];
  };
  const auto given = [&](const Tie& tie) -> uint64_t {
    return inputs[tie.input].shape[tie.size.axis()];
  };
  for (const Tie& tie : ties_) {
    const Tie& first = *std::find_if(ties_.begin(), ties_.end(), [&](const Tie& each) {
      return each.size.symbol() == tie.size.symbol();
    });
    const uint64_t steps = (given(first) - least(first)) / first.size.step();
    const uint64_t expected = least(tie) + steps * tie.size.step();
    if (given(tie) == expected) continue;
    const std::string wanted = &tie == &first
                                   ? text(least(tie), " plus a multiple of ", tie.size.step())
                                   : text(expected, " to agree with dimension ", first.size.axis(),
                                          " of '", inputs_[first.input].name, "'");
    fail(VKD_ERROR_INPUT, "Input '", inputs_[tie.input].name, "' is ", describe(inputs[tie.input]),
         ", but its dimension ", tie.size.axis(), " must be ", wanted, ".");
  }
}

}  // namespace vkd
