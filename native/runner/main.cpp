// vkdelegate-run: runs a file on a device that has no Python.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <filesystem>

#include "arrays.h"
#include "format/tensor.h"
#include "generate.h"
#include "open_model.h"

namespace vkd::runner {
namespace {

void print(const std::string& line) { std::puts(plain(line).c_str()); }

template <typename Work>
double milliseconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
      .count();
}

std::string describe_method(const vkd_method& method) {
  const auto label = [](const vkd_port& port) { return text(port.name, ": ", describe(port)); };
  return text(method.name, "(", joined(Span(method.inputs, method.input_count), ", ", label),
              ") -> (", joined(Span(method.outputs, method.output_count), ", ", label), ")");
}

const vkd_method& method_for(OpenModel& model, const Call& call) {
  const char* name = call.method ? call.method : "forward";
  if (const vkd_method* method = model.find(name)) return *method;
  if (!call.method && model.info().method_count) return model.info().methods[0];
  fail(VKD_ERROR_INPUT, vkd_last_error());  // which `find` has left
}

void bench(OpenModel& model, const char* method, Span<vkd_tensor> inputs, int64_t repeats) {
  std::vector<double> times;
  for (int64_t count = 0; count < repeats; ++count) {
    times.push_back(milliseconds_of([&] { model.run(method, inputs); }));
  }
  std::sort(times.begin(), times.end());
  std::printf("%zu more calls: median %.4f ms, fastest %.4f ms, slowest %.4f ms\n", times.size(),
              times[times.size() / 2], times.front(), times.back());
}

void make_call(OpenModel& model, const Call& call) {
  const vkd_method& method = method_for(model, call);
  const size_t saved = call.outputs.size();
  if (call.inputs.size() != method.input_count || (saved && saved != method.output_count)) {
    fail(VKD_ERROR_INPUT, "The call has ", call.inputs.size(), " inputs and ", saved,
         " of -o, but the method is ", describe_method(method), ".");
  }
  std::vector<Array> arrays;
  std::vector<vkd_tensor> inputs;
  for (size_t at = 0; at < method.input_count; ++at) {
    inputs.push_back(arrays.emplace_back(read_input(call.inputs[at], method.inputs[at])).tensor);
  }
  const double first = milliseconds_of([&] { model.run(method.name, inputs); });
  const std::string where =
      text(method.name, " on ", model.info().device, ", target ", model.info().target);
  std::printf("%s: %.3f ms\n", plain(where).c_str(), first);
  for (size_t at = 0; at < method.output_count; ++at) {
    const vkd_tensor& result = model.result(at);
    print(text("  ", method.outputs[at].name, "  ", describe(result), "  ", preview(result)));
    if (saved) write_output(call.outputs[at], result);
  }
  if (call.repeats) bench(model, method.name, inputs, call.repeats);
}

void use_model(const Options& options) {
  for (const Call& call : options.calls) {
    for (const std::string& path : call.outputs) check_output_path(path);
  }
  OpenModel model(options);
  if (options.seed) model.seed(*options.seed);
  if (options.task == Task::kGenerate) {
    generate(model, options);
  } else if (options.task == Task::kList) {
    for (const vkd_method& method : Span(model.info().methods, model.info().method_count)) {
      print(describe_method(method));
    }
  } else {
    for (const Call& call : options.calls) make_call(model, call);
  }
}

void perform(const Options& options) {
  if (options.task == Task::kHelp) {
    std::fputs(kUsage, stdout);
  } else if (options.task == Task::kVersion) {
    print(text("vkdelegate-run ", vkd_version()));
  } else if (options.task == Task::kDescribe) {
    const char* json = nullptr;
    succeed(vkd_describe_device(options.device, &json));
    std::puts(json);
  } else {
    use_model(options);
  }
  if (std::fflush(stdout) != 0 || std::ferror(stdout)) {
    fail(VKD_ERROR_INPUT, "Cannot write to standard output.");
  }
}

int exit_status(const std::vector<std::string>& arguments) {
  try {
    perform(parse_options(arguments));
    return 0;
  } catch (const UsageError& error) {
    std::fprintf(stderr, "error: %s See --help.\n", error.what());
    return 2;
  } catch (...) {
    record_failure();
    std::fprintf(stderr, "error: %s\n", last_error());
    return 1;
  }
}

}  // namespace
}  // namespace vkd::runner

#ifdef _WIN32
int wmain(int count, wchar_t** words) {
  std::vector<std::string> arguments;
  for (int at = 1; at < count; ++at)
    arguments.push_back(std::filesystem::path(words[at]).u8string());
  return vkd::runner::exit_status(arguments);
}
#else
int main(int count, char** words) { return vkd::runner::exit_status({words + 1, words + count}); }
#endif
