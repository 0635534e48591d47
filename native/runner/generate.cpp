#include "generate.h"

#include <algorithm>
#include <cstdio>
#include <cstring>

namespace vkd::runner {
namespace {

constexpr int64_t kMostTokensAtOnce = 512;  // as in api/slots.py
constexpr int64_t kUsualTokens = 32;

[[noreturn]] void not_a_language_model() {
  fail(VKD_ERROR_INPUT, "--generate takes a file that vkdelegate.export_causal_lm made.");
}

int64_t integer_from(OpenModel& model, const char* method, Span<vkd_tensor> inputs = {}) {
  if (model.find(method)->output_count == 0) not_a_language_model();
  model.run(method, inputs);
  const vkd_tensor& result = model.result(0);
  int64_t integer = 0;
  if (result.dtype != VKD_INT64 || result.bytes != sizeof integer) not_a_language_model();
  std::memcpy(&integer, result.data, sizeof integer);
  return integer;
}

// Has the cache of `known` tokens hold them all, and gives the likeliest next one. The file was
// compiled for parts whose lengths are powers of two, so the last may overlap the one before it,
// unless the model's memory only goes forward.
int64_t read_tokens(OpenModel& model, const std::vector<int64_t>& tokens, int64_t known,
                    int64_t switch_position, bool overlaps) {
  int64_t likeliest = -1;
  const auto read_last = [&](int64_t count) {
    const int64_t start = known - count;
    const auto bytes = static_cast<size_t>(count) * sizeof(int64_t);
    const std::vector<vkd_tensor> inputs = {
        {VKD_INT64, 2, {1, count}, tokens.data() + start, bytes},
        {VKD_INT64, 1, {1}, &start, sizeof start}};
    likeliest = integer_from(model, "forward", inputs);
  };
  const auto length = static_cast<int64_t>(tokens.size());
  if (known <= switch_position && switch_position < length) {
    // LongRoPE encodes a whole part by its last position, so the first must pass the switch.
    known = switch_position + 1;
    read_last(known);
  }
  while (known < length) {
    const int64_t longest = std::min(overlaps ? length : length - known, kMostTokensAtOnce);
    int64_t count = 1;
    while (count < length - known && 2 * count <= longest) count *= 2;
    known = std::min(known + count, length);
    read_last(count);
  }
  return likeliest;
}

}  // namespace

void generate(OpenModel& model, const Options& options) {
  const vkd_method* forward = model.find("forward");
  if (!forward || !model.find("logits") || forward->input_count != 2) not_a_language_model();
  const int64_t context = forward->inputs[0].most[1];
  const int64_t switch_position = model.find("switch") ? integer_from(model, "switch") : -1;
  const bool overlaps = !model.find("position");

  std::vector<int64_t> tokens = options.prompt;
  int64_t known = 0;
  for (int64_t count = 0; count < options.most_tokens.value_or(kUsualTokens); ++count) {
    const auto length = static_cast<int64_t>(tokens.size());
    if (length > context) {
      fail(VKD_ERROR_INPUT, "The prompt and the answer so far have ", length,
           " tokens, which do not fit in the context of ", context, ".");
    }
    const int64_t token = read_tokens(model, tokens, known, switch_position, overlaps);
    if (token < 0) {
      fail(VKD_ERROR_INPUT,
           "The model's logits are not finite. If it overflows float16, export it "
           "with precision='fp32'.");
    }
    if (std::count(options.stops.begin(), options.stops.end(), token)) break;
    std::fputs(text(count ? "," : "", token).c_str(), stdout);
    std::fflush(stdout);
    known = length;
    tokens.push_back(token);
  }
  std::puts("");
}

}  // namespace vkd::runner
