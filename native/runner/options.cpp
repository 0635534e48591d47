#include "options.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <set>
#include <utility>

#include "base/text.h"

namespace vkd::runner {

const char* const kUsage =
    R"(usage: vkdelegate-run MODEL.pte [WEIGHTS.ptd ...] [INPUT ...] [options]

Runs a file that was exported with native=True. An INPUT is a .npy file, a .bin or .raw file of
row-major elements, or a number. There is one for each of the method's inputs, in order.

  -o FILE          save the next result, as .npy, .bin or .raw; give it once for each
  --data FILE      a file of weights, whatever its name ends in
  --method NAME    the method to call; by default `forward`, or else the first
  --bench N        then call it N times more, and print how long that takes
  --then           start another call, which finds the state that this one left
  --generate IDS   print the likeliest tokens after these, such as 1,15,27
  --max-tokens N   at most this many; by default 32
  --stop IDS       the tokens that end the answer
  --seed N         where the model's random numbers start; by default a new seed
  --device D       an index, or part of a name
  --target NAME    which of the file's targets to use; by default the first that fits
  --list           print the methods, with their inputs and outputs
  --describe       print the device as JSON, for native=[...] at export; needs no model
  --version, --help
)";

namespace {

template <typename Number = int64_t>
Number count_in(std::string_view word, const std::string& option) {
  Number count = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), count);
  if (error != std::errc() || end != word.data() + word.size() || word.front() == '-') {
    throw UsageError(text(option, " takes whole numbers of at least 0, not '", word, "'."));
  }
  return count;
}

std::vector<int64_t> tokens_in(std::string_view list, const std::string& option) {
  std::vector<int64_t> tokens;
  for (size_t start = 0; start <= list.size();) {
    const size_t end = std::min(list.find(',', start), list.size());
    tokens.push_back(count_in(list.substr(start, end - start), option));
    start = end + 1;
  }
  return tokens;
}

// An input may be a negative number, such as -2, -.5 or -inf.
bool looks_like_option(const std::string& word) {
  char* end = nullptr;
  std::strtod(word.c_str(), &end);
  return word.rfind('-', 0) == 0 && *end;
}

void check_together(const Options& options) {
  if (!options.model && options.task != Task::kDescribe) throw UsageError("Name a model.");
  const Call& first = options.calls.front();
  if (options.task != Task::kCall && (options.calls.size() > 1 || first.method || first.repeats ||
                                      !first.inputs.empty() || !first.outputs.empty())) {
    throw UsageError("--generate, --list and --describe take no inputs and no options of a call.");
  }
  if (options.task != Task::kGenerate && (options.most_tokens || !options.stops.empty())) {
    throw UsageError("--max-tokens and --stop go with --generate.");
  }
  for (const Call& call : options.calls) {
    if (std::set(call.outputs.begin(), call.outputs.end()).size() < call.outputs.size()) {
      throw UsageError("Each result of a call needs a file of its own.");
    }
  }
}

}  // namespace

Options parse_options(const std::vector<std::string>& arguments) {
  Options options;
  const auto choose = [&](Task task) {
    if (std::exchange(options.task, task) != Task::kCall) {
      throw UsageError("Give only one of --generate, --list and --describe.");
    }
  };
  for (size_t at = 0; at < arguments.size(); ++at) {
    const std::string& word = arguments[at];
    const auto value = [&] {
      if (++at == arguments.size()) throw UsageError(word + " needs a value.");
      return arguments[at].c_str();
    };
    Call& call = options.calls.back();
    if (word == "-o" || word == "--output") {
      call.outputs.emplace_back(value());
    } else if (word == "--data") {
      options.data.push_back(value());
    } else if (word == "--method") {
      call.method = value();
    } else if (word == "--bench") {
      call.repeats = count_in(value(), word);
    } else if (word == "--then") {
      options.calls.emplace_back();
    } else if (word == "--generate") {
      choose(Task::kGenerate);
      options.prompt = tokens_in(value(), word);
    } else if (word == "--max-tokens") {
      options.most_tokens = count_in(value(), word);
    } else if (word == "--stop") {
      for (const int64_t token : tokens_in(value(), word)) options.stops.push_back(token);
    } else if (word == "--seed") {
      options.seed = count_in<uint64_t>(value(), word);
    } else if (word == "--device") {
      options.device = value();
    } else if (word == "--target") {
      options.target = value();
    } else if (word == "--list") {
      choose(Task::kList);
    } else if (word == "--describe") {
      choose(Task::kDescribe);
    } else if (word == "--version") {
      return {Task::kVersion};
    } else if (word == "-h" || word == "--help") {
      return {Task::kHelp};
    } else if (looks_like_option(word)) {
      throw UsageError(text("There is no option ", word, "."));
    } else if (has_suffix(word, ".ptd")) {
      options.data.push_back(word.c_str());
    } else if (!options.model) {
      options.model = word.c_str();
    } else {
      call.inputs.push_back(word);
    }
  }
  check_together(options);
  return options;
}

}  // namespace vkd::runner
