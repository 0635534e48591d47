// Suballocates ranges of a few large buffers.
#pragma once

#include <list>
#include <map>
#include <mutex>

#include "vk/context.h"

namespace vkd {

enum class Place : uint8_t { kDevice, kHost };

// One device allocation with one buffer over all of it.
struct Block {
  Place place;
  uint64_t size;
  Owned<VkDeviceMemory> memory;
  Owned<VkBuffer> buffer;
  uint8_t* mapped = nullptr;
  bool is_coherent = false;
  std::map<uint64_t, uint64_t> taken;  // the start and the end of each range in use
};

class Allocator;

// A range of a block, which is given back when this is destroyed.
class Allocation {
 public:
  Allocation() = default;
  Allocation(Allocator& allocator, Block& block, uint64_t offset, uint64_t size)
      : block_(&block, {&allocator, offset}), size_(size) {}

  VkBuffer buffer() const { return block_->buffer.get(); }
  uint64_t offset() const { return block_.get_deleter().offset; }
  uint64_t size() const { return block_ ? size_ : 0; }

  // These three are for host memory.
  uint8_t* data() const { return block_->mapped + offset(); }
  void flush() const;       // makes the host's writes visible to the device
  void invalidate() const;  // and the reverse

 private:
  struct GiveBack {
    Allocator* allocator;
    uint64_t offset;
    void operator()(Block* block) const;
  };

  void synchronize(Function<PFN_vkFlushMappedMemoryRanges> DeviceApi::*function) const;

  std::unique_ptr<Block, GiveBack> block_;
  uint64_t size_ = 0;
};

class Allocator {
 public:
  explicit Allocator(const Context& context) : context_(context) {}

  Allocation allocate(uint64_t size, Place place);

 private:
  friend class Allocation;

  Block& add_block(uint64_t size, Place place);
  void give_back(Block& block, uint64_t offset);

  const Context& context_;
  std::mutex mutex_;
  std::list<Block> blocks_;
};

}  // namespace vkd
