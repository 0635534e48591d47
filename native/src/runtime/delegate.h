// Runs one delegate: finds the executable for each set of input shapes, and replays it.
#pragma once

#include <map>
#include <memory>

#include "runtime/recording.h"
#include "runtime/session.h"

namespace vkd {

// Use it, and destroy it, only while it is your turn in the session.
class Delegate {
 public:
  Delegate(Program& program, uint32_t index, DataSource source);

  // One of its executables. All have the same numbers, types and ranks of inputs and outputs.
  const Executable& example() const { return example_; }

  // If only one set of input shapes is possible, does all that a first call would do.
  void prepare();

  // Each input has as many bytes as its shape says. The results last until the next call.
  Span<vkd_tensor> run(Span<vkd_tensor> inputs);

 private:
  using Key = std::vector<int64_t>;

  struct Plan {
    std::unique_ptr<Recording> recording;
    uint64_t last_use;
  };

  size_t find_variant(Span<vkd_tensor> inputs) const;
  Plan& record(size_t variant);
  void make_room(const Executable& executable);

  Program& program_;
  const stored::Delegate& stored_;
  DataSource source_;
  Executable example_;
  // The executables take turns, and so share their arenas and their host buffers.
  std::map<Place, std::vector<Allocation>> scratch_;
  std::map<Key, Plan> plans_;
  Key key_;  // of the call at hand
  uint64_t calls_ = 0;
};

}  // namespace vkd
