// `stress TRIAL MODEL.pte` puts the C API through what only a program in C++ can arrange.
// VKDELEGATE_LOADER must name the faulty loader.
#include <sys/wait.h>
#include <unistd.h>
#include <vkdelegate.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

#include "faulty_loader.h"

namespace {

#define EXPECT(condition) expect(condition, #condition)

void expect(bool holds, const char* condition) {
  if (holds) return;
  const char* failed = faults().failed;
  std::printf("not so: %s, at call %ld (%s). Last error: %s\n", condition, faults().failing.load(),
              failed ? failed : "none", vkd_last_error());
  std::fflush(stdout);
  std::_Exit(1);
}

// Calls `forward` at its least sizes, with every float32 element 0.5 and any other 0.
class Caller {
 public:
  explicit Caller(vkd_model* model) : model_(model) {
    const vkd_method* forward = vkd_find_method(model, "forward");
    for (size_t at = 0; at < forward->input_count; ++at) {
      const vkd_port& port = forward->inputs[at];
      vkd_tensor input{port.dtype, port.rank, {}, nullptr, vkd_dtype_size(port.dtype)};
      for (size_t axis = 0; axis < port.rank; ++axis) {
        input.shape[axis] = std::max<int64_t>(port.least[axis], 1);
        input.bytes *= input.shape[axis];
      }
      const float element = port.dtype == VKD_FLOAT32 ? 0.5F : 0;
      input.data = elements_.emplace_back(input.bytes / sizeof element + 1, element).data();
      inputs_.push_back(input);
    }
  }
  ~Caller() { vkd_free_results(results_); }
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;

  vkd_status run() { return vkd_run(model_, "forward", inputs_.data(), inputs_.size(), &results_); }

  std::string answer() const {
    const vkd_tensor* first = vkd_result(results_, 0);
    return {static_cast<const char*>(first->data), first->bytes};
  }

 private:
  vkd_model* model_;
  std::vector<std::vector<float>> elements_;
  std::vector<vkd_tensor> inputs_;
  vkd_results* results_ = nullptr;
};

vkd_model* opened(const char* path) {
  vkd_model* model = nullptr;
  EXPECT(vkd_open(path, nullptr, 0, nullptr, &model) == VKD_OK);
  return model;
}

std::string first_answer(vkd_model* model) {
  Caller caller(model);
  EXPECT(vkd_reset_state(model) == VKD_OK && caller.run() == VKD_OK);
  return caller.answer();
}

// Returns whether the fault was met.
bool survive_fault(const char* path, const std::string& expected) {
  vkd_model* model = nullptr;
  vkd_status status = vkd_open(path, nullptr, 0, nullptr, &model);
  if (status == VKD_OK) status = Caller(model).run();
  if (status == VKD_OK) status = vkd_reset_state(model);
  faults().calls = faults().failing + 1;
  const char* failed = faults().failed;
  // Another heap, or a smaller block, may make up for memory.
  EXPECT((status != VKD_OK) == (failed != nullptr) || std::strcmp(failed, "vkAllocateMemory") == 0);
  if (status == VKD_ERROR_DEVICE_LOST) {
    EXPECT(Caller(model).run() == VKD_ERROR_DEVICE_LOST);
    vkd_model* again = opened(path);
    vkd_close(model);
    model = again;
  } else {
    EXPECT(status == VKD_OK || status == VKD_ERROR_OUT_OF_MEMORY);
  }
  if (model) EXPECT(first_answer(model) == expected);
  vkd_close(model);
  EXPECT(faults().objects == 0);
  return failed != nullptr;
}

void fail_each_call(const char* path) {
  vkd_model* model = opened(path);
  const std::string expected = first_answer(model);
  EXPECT(faults().objects > 0);
  vkd_close(model);
  const auto meets_fault = [&](long call, bool is_loss) {
    faults().calls = 0;
    faults().failing = call;
    faults().is_loss = is_loss;
    faults().failed = nullptr;
    return survive_fault(path, expected);
  };
  long call = 0;
  for (; meets_fault(call, false); ++call) {
    const std::string failed = faults().failed.load();
    if (failed == "vkQueueSubmit" || failed == "vkWaitForFences") meets_fault(call, true);
  }
  std::printf("%ld calls failed in turn\n", call);
}

// Each byte that is changed gives an error or a model, and each cut that loses data an error.
void damage(const char* path) {
  vkd_model* keeps_the_device = opened(path);
  std::vector<char> file;
  std::FILE* stream = std::fopen(path, "rb");
  for (int byte = 0; (byte = std::fgetc(stream)) != EOF;) file.push_back(static_cast<char>(byte));
  std::fclose(stream);
  const auto status_of = [](const std::vector<char>& contents) {
    vkd_model* model = nullptr;
    const vkd_status status =
        vkd_open_memory({contents.data(), contents.size()}, nullptr, 0, nullptr, &model);
    EXPECT(status != VKD_ERROR_INTERNAL && (status == VKD_OK) == (model != nullptr));
    vkd_close(model);
    return status;
  };
  long refused = 0;
  for (size_t at = 0; at < file.size(); at += 1 + at / 64) {
    EXPECT(status_of({file.data(), file.data() + at}) == VKD_ERROR_FORMAT);
    file[at] = static_cast<char>(~file[at]);
    refused += status_of(file) != VKD_OK;
    file[at] = static_cast<char>(~file[at]);
  }
  EXPECT(refused > 0 && status_of(file) == VKD_OK);
  file.insert(file.begin(), 0);
  vkd_model* misaligned = nullptr;
  EXPECT(vkd_open_memory({&file[1], file.size() - 1}, nullptr, 0, nullptr, &misaligned) == VKD_OK);
  EXPECT(first_answer(misaligned) == first_answer(keeps_the_device));
  vkd_close(misaligned);
  vkd_close(keeps_the_device);
}

// For a model without state. Half of the threads share one, and the others have their own.
void use_threads(const char* path) {
  vkd_model* shared = opened(path);
  const std::string expected = first_answer(shared);
  std::vector<std::thread> threads(4);
  for (size_t number = 0; number < threads.size(); ++number) {
    threads[number] = std::thread([&, number] {
      vkd_model* own = number % 2 ? opened(path) : nullptr;
      for (int call = 0; call < 20; ++call) EXPECT(first_answer(own ? own : shared) == expected);
      vkd_close(own);
    });
  }
  for (std::thread& thread : threads) thread.join();
  vkd_close(shared);
  EXPECT(faults().objects == 0);
}

void repeat(const char* path) {
  vkd_model* model = opened(path);
  Caller caller(model);
  EXPECT(caller.run() == VKD_OK);
  const long objects = faults().objects, submissions = faults().submissions;
  EXPECT(caller.run() == VKD_OK);
  EXPECT(faults().objects == objects && faults().submissions == submissions + 1);

  const pid_t child = fork();
  if (child == 0) std::_Exit(caller.run());
  int status = 0;
  EXPECT(waitpid(child, &status, 0) == child && WEXITSTATUS(status) == VKD_ERROR_DEVICE);
  EXPECT(vkd_run(model, "forward", nullptr, 1, nullptr) == VKD_ERROR_INPUT);
  vkd_close(model);
}

// What the device may still be using is never freed.
void hang(const char* path) {
  vkd_model* model = opened(path);
  const std::string expected = first_answer(model);
  faults().hangs = true;
  EXPECT(Caller(model).run() == VKD_ERROR_DEVICE_LOST);
  faults().hangs = false;
  EXPECT(first_answer(opened(path)) == expected);
  const long objects = faults().objects;
  vkd_close(model);
  EXPECT(faults().objects == objects);
  EXPECT(first_answer(opened(path)) == expected);
  std::_Exit(0);
}

}  // namespace

int main(int count, char** words) {
  const std::pair<std::string, void (*)(const char*)> trials[] = {{"faults", fail_each_call},
                                                                  {"damage", damage},
                                                                  {"threads", use_threads},
                                                                  {"repeat", repeat},
                                                                  {"hang", hang}};
  for (const auto& [name, trial] : trials) {
    if (count != 3 || name != words[1]) continue;
    trial(words[2]);
    return 0;
  }
  return 2;
}
