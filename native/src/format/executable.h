// All that a device must do for one set of input shapes. Whoever replays it knows no operator.
#pragma once

#include <vkdelegate.h>

#include <array>
#include <string_view>
#include <vector>

#include "format/library.h"

namespace vkd {

constexpr uint64_t kMostBufferBytes = uint64_t{1} << 48;  // so that no sum of a few overflows
constexpr uint32_t kPushConstantBytes = 128;
constexpr uint64_t kFlagPitch = 256;  // bytes from one fault flag to the next

constexpr bool is_resident(stored::BufferKind kind) {
  using Kind = stored::BufferKind;
  return kind == Kind::WEIGHT || kind == Kind::STATE || kind == Kind::PACKED;
}

constexpr bool is_mapped(stored::BufferKind kind) {
  using Kind = stored::BufferKind;
  return kind == Kind::HOST || kind == Kind::RESULT || kind == Kind::FLAGS;
}

struct Buffer {
  stored::BufferKind kind;
  uint64_t size;
  uint32_t resident;  // its index in the rung, if it is one
};

// Where a call leaves the true size of one dimension of a result, as an int64.
struct Count {
  uint32_t axis;
  uint32_t buffer;
  uint64_t offset;
};

struct Port {
  vkd_tensor tensor;  // without `data`. Where it has counts, its sizes are their bounds.
  bool is_number;
  int64_t number;  // a double is its bits
  uint32_t buffer;
  uint64_t offset;
  bool is_computed;  // a number that the call leaves in the buffer. There a double is a float.
  std::vector<Count> counts;
};

struct Binding {
  uint32_t buffer;
  uint64_t offset;
  uint64_t size;
};

struct Dispatch {
  uint32_t pipeline;
  std::array<uint32_t, 2> grid;
  std::array<uint32_t, 2> base;  // the first workgroup, where this is a slice of a grid
  std::vector<Binding> bindings;
  std::vector<uint32_t> push;
};

using Stage = std::vector<Dispatch>;  // independent dispatches
using Submission = std::vector<Stage>;

struct Executable {
  std::vector<Buffer> buffers;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<std::string_view> faults;
  std::vector<std::string_view> overflows;
  std::vector<Submission> submissions;
};

// Every index, offset and size in what these two return has been checked.
Executable read_variant(const Library& library, const stored::Rung& rung,
                        const stored::Delegate& delegate, size_t variant);
Executable read_prepack(const Library& library, const stored::Rung& rung, uint32_t resident);

}  // namespace vkd
