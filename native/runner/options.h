// The runner's command line.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace vkd::runner {

extern const char* const kUsage;

struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Call {
  const char* method = nullptr;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  int64_t repeats = 0;
};

enum class Task : uint8_t { kCall, kGenerate, kList, kDescribe, kHelp, kVersion };

// It points into the arguments.
struct Options {
  Task task = Task::kCall;
  const char* model = nullptr;
  std::vector<const char*> data;
  const char* device = nullptr;
  const char* target = nullptr;
  std::vector<Call> calls = {Call{}};
  std::vector<int64_t> prompt;
  std::vector<int64_t> stops;
  std::optional<int64_t> most_tokens;
  std::optional<uint64_t> seed;
};

Options parse_options(const std::vector<std::string>& arguments);

inline bool has_suffix(std::string_view word, std::string_view suffix) {
  return word.size() >= suffix.size() && word.substr(word.size() - suffix.size()) == suffix;
}

}  // namespace vkd::runner
