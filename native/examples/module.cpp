// The same through ExecuTorch's Module, which also runs what export left to the CPU. Nothing here
// names vkdelegate: linking its library registers the backend.
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <algorithm>
#include <cstdio>

int main(int count, char** words) {
  executorch::extension::Module model(count > 1 ? words[1] : "model.pte");
  const auto method = model.method_meta("forward");
  if (!method.ok() || !method->input_tensor_meta(0).ok()) return 1;
  const auto sizes = method->input_tensor_meta(0)->sizes();
  const auto input = executorch::extension::zeros({sizes.begin(), sizes.end()});  // your data

  const auto results = model.forward(input);
  if (!results.ok()) return 1;  // the backend has said why on standard error
  const auto& output = results->front().toTensor();
  const auto* scores = output.const_data_ptr<float>();
  std::printf("class %td\n", std::max_element(scores, scores + output.numel()) - scores);
  return 0;
}
