#include "format/executable.h"

#include "base/alignment.h"
#include "format/tensor.h"

namespace vkd {
namespace {

// The first word of a port, where it is not a plain tensor.
constexpr uint32_t kKnownNumber = 1, kCountedTensor = 2, kComputedNumber = 3;

// Follows the grammar at the top of native.fbs.
class TapeReader {
 public:
  TapeReader(const Library& library, const stored::Rung& rung, Span<uint32_t> tape)
      : library_(library), rung_(rung), needs_(*rung.needs()), tape_(tape) {}

  // Nobody reaches a prepack's ports from the host, and they may be of packed types.
  Executable read(bool is_prepack) && {
    result_.buffers = list(&TapeReader::buffer);
    for (auto* ports : {&result_.inputs, &result_.outputs}) {
      for (const Port& unchecked : list(&TapeReader::port)) {
        if (!is_prepack) ports->push_back(checked(unchecked));
      }
    }
    result_.faults = list(&TapeReader::message);
    result_.overflows = list(&TapeReader::message);
    result_.submissions = list(&TapeReader::submission);
    if (position_ != tape_.size()) damaged("an executable goes on past its end");
    return std::move(result_);
  }

 private:
  uint32_t word() {
    if (position_ == tape_.size()) damaged("an executable ends early");
    return tape_[position_++];
  }

  uint64_t wide() {
    const uint64_t low = word();
    return uint64_t{word()} << 32 | low;
  }

  template <typename Item>
  std::vector<Item> list(Item (TapeReader::*item)()) {
    const uint32_t length = word();
    if (length > tape_.size() - position_) damaged("an executable ends early");
    std::vector<Item> items;
    items.reserve(length);
    for (uint32_t index = 0; index < length; ++index) items.push_back((this->*item)());
    return items;
  }

  Buffer buffer() {
    const uint32_t code = word();
    const uint64_t value = wide();
    const auto kind = static_cast<stored::BufferKind>(code);
    if (code > static_cast<uint32_t>(stored::BufferKind::RESULT) ||
        kind == stored::BufferKind::CALLER || value > kMostBufferBytes) {
      damaged("it has an impossible buffer");
    }
    if (!is_resident(kind)) return {kind, value, 0};
    const auto& resident = pick(rung_.residents(), value, "weight");
    return {resident.kind(), resident.size(), static_cast<uint32_t>(value)};
  }

  Port port() {
    Port port{};
    const uint32_t form = word();
    if (form > kComputedNumber) damaged("it has an impossible input or output");
    port.is_computed = form == kComputedNumber;
    port.is_number = form == kKnownNumber || port.is_computed;
    port.tensor.dtype = static_cast<int32_t>(word());
    if (form == kKnownNumber) {
      port.number = static_cast<int64_t>(wide());
    } else {
      port.tensor.rank = word();
      if (port.tensor.rank > VKD_MAX_RANK) damaged("it has a tensor of rank ", port.tensor.rank);
      for (size_t axis = 0; axis < port.tensor.rank; ++axis) {
        port.tensor.shape[axis] = static_cast<int64_t>(wide());
      }
      port.buffer = word();
      port.offset = wide();
    }
    if (form == kCountedTensor) port.counts = list(&TapeReader::count);
    return port;
  }

  Count count() { return {word(), word(), wide()}; }  // braces are evaluated in order

  Port checked(Port port) const {
    port.tensor.dtype = stored_dtype(port.tensor.dtype, port.is_number);
    const auto bytes = byte_size(port.tensor);
    if (!bytes) damaged("it has a tensor of ", describe(port.tensor));
    port.tensor.bytes = *bytes;
    if (port.is_number && port.tensor.rank) damaged("it has a number with a shape");
    if (!port.is_number || port.is_computed) check_mapped(port.buffer, port.offset, *bytes);
    for (const Count& each : port.counts) {
      if (each.axis >= port.tensor.rank) damaged("it counts a dimension that a result lacks");
      check_mapped(each.buffer, each.offset, sizeof(int64_t));
    }
    return port;
  }

  void check_mapped(uint32_t buffer, uint64_t offset, uint64_t bytes) const {
    check_range(buffer, offset, bytes);
    if (!is_mapped(result_.buffers[buffer].kind)) {
      damaged("an input or an output lies where the host cannot reach");
    }
  }

  std::string_view message() { return pick(library_->messages(), word(), "message").string_view(); }

  Submission submission() { return list(&TapeReader::stage); }

  Stage stage() { return list(&TapeReader::dispatch); }

  Dispatch dispatch() {
    // Braces are evaluated in order.
    Dispatch read{word(),
                  {word(), word()},
                  {word(), word()},
                  list(&TapeReader::binding),
                  list(&TapeReader::word)};
    const auto& pipeline = pick(library_->pipelines(), read.pipeline, "pipeline");
    if (read.bindings.size() != pipeline.slots()->size() ||
        read.push.size() > kPushConstantBytes / sizeof(uint32_t) ||
        ((read.base[0] || read.base[1]) && !pipeline.is_sliced())) {
      damaged("a dispatch does not fit its pipeline");
    }
    if (read.bindings.size() > needs_.max_buffers() ||
        !fits(read.base[0], read.grid[0], needs_.max_groups()) ||
        !fits(read.base[1], read.grid[1], needs_.max_groups())) {
      damaged("a dispatch exceeds its target's limits");
    }
    return read;
  }

  Binding binding() {
    const Binding read{word(), wide(), wide()};
    check_range(read.buffer, read.offset, read.size);
    if (read.offset % kBindingAlignment || !read.size || read.size > needs_.max_binding_bytes()) {
      damaged("it binds a range that no device takes");
    }
    return read;
  }

  void check_range(uint32_t buffer, uint64_t offset, uint64_t size) const {
    if (buffer >= result_.buffers.size() || !fits(offset, size, result_.buffers[buffer].size)) {
      damaged("an executable reaches outside its buffers");
    }
  }

  const Library& library_;
  const stored::Rung& rung_;
  const stored::Needs& needs_;
  Span<uint32_t> tape_;
  size_t position_ = 0;
  Executable result_;
};

}  // namespace

Executable read_variant(const Library& library, const stored::Rung& rung,
                        const stored::Delegate& delegate, size_t variant) {
  const auto& place = pick(delegate.variants(), variant, "executable");
  const auto& shared = pick(delegate.templates(), place.template_index(), "template");
  const Span words = numbers(shared.words());
  const Span cells = numbers(shared.cells());
  std::vector tape(words.begin(), words.end());
  for (const stored::Hole* hole : all(shared.holes())) {
    const uint64_t cell = uint64_t{place.row()} * shared.columns() + hole->column();
    if (hole->position() >= tape.size() || cell >= cells.size()) damaged("a template is broken");
    tape[hole->position()] = cells[static_cast<size_t>(cell)];
  }
  return TapeReader(library, rung, tape).read(/*is_prepack=*/false);
}

Executable read_prepack(const Library& library, const stored::Rung& rung, uint32_t resident) {
  const Span tape = numbers(pick(rung.residents(), resident, "weight").prepack());
  Executable executable = TapeReader(library, rung, tape).read(/*is_prepack=*/true);
  for (const Buffer& buffer : executable.buffers) {
    if (is_resident(buffer.kind) && buffer.resident > resident) {
      damaged("a weight is packed from a later one");
    }
  }
  return executable;
}

}  // namespace vkd
