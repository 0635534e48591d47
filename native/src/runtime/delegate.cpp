#include "runtime/delegate.h"

#include <algorithm>

#include "format/tensor.h"
#include "runtime/weights.h"

namespace vkd {
namespace {

constexpr size_t kMostPlans = 128;
// Growing makes every plan record again, so a small model does it in one go.
constexpr uint64_t kLeastGrownBytes = 2 << 20;

bool is_scratch(const Buffer& buffer) {
  return !is_resident(buffer.kind) && buffer.kind != stored::BufferKind::FLAGS;
}

Place place_of(const Buffer& buffer) {
  return is_mapped(buffer.kind) ? Place::kHost : Place::kDevice;
}

bool is_same_kind(const vkd_tensor& one, const vkd_tensor& other) {
  return one.dtype == other.dtype && one.rank == other.rank;
}

bool are_same_kinds(const std::vector<Port>& ports, const std::vector<Port>& others) {
  return std::equal(ports.begin(), ports.end(), others.begin(), others.end(),
                    [](const Port& one, const Port& other) {
                      return one.is_number == other.is_number &&
                             is_same_kind(one.tensor, other.tensor);
                    });
}

int64_t bits_of(const vkd_tensor& number) {
  int64_t bits = 0;
  std::memcpy(&bits, number.data, number.bytes);
  return number.dtype == VKD_BOOL ? bits != 0 : bits;
}

}  // namespace

Delegate::Delegate(Program& program, uint32_t index, DataSource source)
    : program_(program),
      stored_(pick(program.rung.delegates(), index, "delegate")),
      source_(std::move(source)),
      example_(read_variant(program.library, program.rung, stored_, 0)) {}

void Delegate::prepare() {
  if (stored_.variants()->size() == 1) record(0);
}

Span<vkd_tensor> Delegate::run(Span<vkd_tensor> inputs) {
  if (inputs.size() != example_.inputs.size()) damaged("it calls a delegate wrongly");
  key_.clear();
  for (size_t at = 0; at < inputs.size(); ++at) {
    const vkd_tensor& input = inputs[at];
    const Port& port = example_.inputs[at];
    if (!is_same_kind(input, port.tensor)) {
      damaged("it passes ", describe(input), " to a delegate that takes ", describe(port.tensor));
    }
    if (port.is_number) key_.push_back(bits_of(input));
    key_.insert(key_.end(), input.shape, input.shape + input.rank);
  }
  const auto known = plans_.find(key_);
  Plan& plan = known != plans_.end() ? known->second : record(find_variant(inputs));
  plan.last_use = ++calls_;
  plan.recording->run(inputs);
  return plan.recording->outputs();
}

size_t Delegate::find_variant(Span<vkd_tensor> inputs) const {
  const int64_t* key = numbers(stored_.keys()).data();
  for (size_t variant = 0; variant < stored_.variants()->size(); ++variant) {
    if (std::equal(key_.begin(), key_.end(), key, key + stored_.key_length())) return variant;
    key += stored_.key_length();
  }
  const auto label = [](const vkd_tensor& input) {
    return input.rank == 0 && input.dtype == VKD_INT64 ? text(bits_of(input)) : describe(input);
  };
  fail(VKD_ERROR_INPUT, "The file was not compiled for the inputs ", joined(inputs, ", ", label),
       ", but for ", string_of(stored_.sizes()), ". Pad them, or export it for their sizes.");
}

Delegate::Plan& Delegate::record(size_t variant) {
  Executable executable = read_variant(program_.library, program_.rung, stored_, variant);
  Key key;
  for (const Port& port : executable.inputs) {
    if (port.is_number) key.push_back(port.number);
    key.insert(key.end(), port.tensor.shape, port.tensor.shape + port.tensor.rank);
  }
  const int64_t* listed = numbers(stored_.keys()).data() + variant * stored_.key_length();
  if (!std::equal(key.begin(), key.end(), listed, listed + stored_.key_length()) ||
      !are_same_kinds(executable.inputs, example_.inputs) ||
      !are_same_kinds(executable.outputs, example_.outputs)) {
    damaged("an executable is listed under other inputs than its own");
  }

  load_for(executable, program_, source_);
  make_room(executable);
  if (plans_.size() >= kMostPlans) {
    plans_.erase(std::min_element(plans_.begin(), plans_.end(), [](auto& one, auto& other) {
      return one.second.last_use < other.second.last_use;
    }));
  }
  std::map<Place, size_t> taken;
  const auto memory_of = [&](const Buffer& buffer) -> const Allocation& {
    if (is_resident(buffer.kind)) return resident_memory(program_, buffer);
    return scratch_[place_of(buffer)][taken[place_of(buffer)]++];
  };
  Session& session = *program_.session;
  auto recording = std::make_unique<Recording>(*session.device, session.lane, program_.pipelines,
                                               std::move(executable), memory_of);
  return plans_[key] = {std::move(recording), calls_};
}

void Delegate::make_room(const Executable& executable) {
  std::map<Place, size_t> taken;
  for (const Buffer& buffer : executable.buffers) {
    if (!is_scratch(buffer)) continue;
    const Place place = place_of(buffer);
    std::vector<Allocation>& held = scratch_[place];
    const size_t at = taken[place]++;
    if (at < held.size() && held[at].size() >= std::max<uint64_t>(buffer.size, 1)) continue;
    plans_.clear();
    if (at == held.size()) held.emplace_back();
    const uint64_t least = held[at].size() ? kLeastGrownBytes : 0;
    held[at] = {};  // first: the old and the new may not fit side by side
    held[at] = program_.session->device->memory.allocate(std::max(buffer.size, least), place);
  }
}

}  // namespace vkd
