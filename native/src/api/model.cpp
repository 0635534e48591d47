#include "api/model.h"

#include <algorithm>

#include "runtime/weights.h"

namespace vkd {

Model::Model(Container file, const vkd_options& options)
    : file_(std::move(file)),
      source_([this](std::string_view key) { return file_.weight(key); }),
      program_(Library(file_.library()), options) {
  for (const stored::Resident* resident : all(program_.rung.residents())) {
    if (!string_of(resident->data_key()).empty())
      first_contents(*resident, source_);  // to fail early
  }
  for (const stored::Method* stored : all(program_.library->methods())) {
    if (stored->obstacle()) continue;
    method_infos_.push_back(methods_.emplace_back(program_, *stored, source_).signature.info());
  }
  if (methods_.empty() && !file_.method_names().empty()) method(file_.method_names().front());
  info_ = {program_.session->device->context.physical().report.name.c_str(),
           string_of(program_.rung.name()).data(), method_infos_.data(), method_infos_.size()};
}

void Model::run(std::string_view name, Span<vkd_tensor> inputs, Outputs& outputs) {
  auto& [delegate, signature, arguments] = method(name);
  signature.check(inputs);
  const auto turn = program_.session->take_turn();
  arguments.clear();
  for (const size_t index : signature.arguments()) arguments.push_back(inputs[index]);
  const Span results = delegate.run(arguments);

  const auto& origins = signature.origins();
  outputs.tensors.clear();
  outputs.elements.resize(std::max(outputs.elements.size(), origins.size()));
  for (size_t at = 0; at < origins.size(); ++at) {
    const auto [is_input, index] = origins[at];
    vkd_tensor& output = outputs.tensors.emplace_back(is_input ? inputs[index] : results[index]);
    const auto* first = static_cast<const uint8_t*>(output.data);
    outputs.elements[at].assign(first, first + output.bytes);
    output.data = outputs.elements[at].data();
  }
}

void Model::reset_state() {
  const auto turn = program_.session->take_turn();
  vkd::reset_state(program_, source_);
}

void Model::seed(uint64_t seed) {
  const auto turn = program_.session->take_turn();
  reseed(*program_.session, seed);
}

Model::Method& Model::method(std::string_view name) {
  for (Method& each : methods_) {
    if (each.signature.info().name == name) return each;
  }
  const auto& names = file_.method_names();
  if (std::find(names.begin(), names.end(), name) == names.end()) {
    fail(VKD_ERROR_INPUT, "The model has no method '", name, "'. It has ", joined(names), ".");
  }
  std::string_view obstacle = "none of it runs on the GPU";
  for (const stored::Method* stored : all(program_.library->methods())) {
    if (string_of(stored->name()) == name) obstacle = string_of(stored->obstacle());
  }
  fail(VKD_ERROR_UNSUPPORTED, "The method '", name, "' needs ExecuTorch's runtime (", obstacle,
       "). Run it there, with libvkdelegate_executorch.");
}

}  // namespace vkd
