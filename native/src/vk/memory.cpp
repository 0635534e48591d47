#include "vk/memory.h"

#include <algorithm>
#include <optional>

#include "base/alignment.h"
#include "base/error.h"

namespace vkd {
namespace {

constexpr VkMemoryPropertyFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
constexpr VkMemoryPropertyFlags kVisible = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT;
constexpr VkMemoryPropertyFlags kCoherent = VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
constexpr VkMemoryPropertyFlags kCached = VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
// Any other kind of memory needs a feature.
constexpr VkMemoryPropertyFlags kPlain = kLocal | kVisible | kCoherent | kCached;

uint64_t usual_block_bytes(Place place) { return place == Place::kHost ? 8 << 20 : 64 << 20; }

std::string mebibytes(uint64_t bytes) {
  return text((bytes >> 20) + (bytes % (1 << 20) > 0), " MiB");
}

// The best type of each heap that could serve, in order of preference.
std::vector<uint32_t> memory_types(const PhysicalDevice& physical,
                                   const VkMemoryRequirements& needs, Place place) {
  std::vector<VkMemoryPropertyFlags> choices = {kLocal};
  if (place == Place::kHost) {
    choices = {kVisible | kCached | kCoherent, kVisible | kCached, kVisible};
  } else if (physical.report.kind != DeviceKind::kDiscrete) {
    choices.push_back(0);  // the "local" heap may be a small part of memory that is all as near
  }
  std::vector<uint32_t> types;
  uint32_t heaps_seen = 0;
  for (const VkMemoryPropertyFlags wanted : choices) {
    for (uint32_t index = 0; index < physical.memory.memoryTypeCount; ++index) {
      const auto [flags, heap] = physical.memory.memoryTypes[index];
      const bool suits = (flags & wanted) == wanted && !(flags & ~kPlain) &&
                         needs.size <= physical.memory.memoryHeaps[heap].size;
      if (suits && (needs.memoryTypeBits >> index & 1) && !(heaps_seen >> heap & 1)) {
        types.push_back(index);
        heaps_seen |= 1U << heap;
      }
    }
  }
  return types;
}

// Nothing if this type of memory has no room.
std::optional<Owned<VkDeviceMemory>> try_memory(const Context& context, uint64_t size,
                                                uint32_t type) {
  const VkMemoryAllocateInfo info{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, nullptr, size, type};
  try {
    return context.make(context.api().vkAllocateMemory, context.api().vkFreeMemory, &info);
  } catch (const Error& error) {
    if (error.status() != VKD_ERROR_OUT_OF_MEMORY) throw;
    return std::nullopt;
  }
}

void map_block(const Context& context, Block& block) {
  void* start = nullptr;
  context.api().vkMapMemory.checked(context.handle(), block.memory.get(), 0, block.size, 0, &start);
  if (!start || reinterpret_cast<intptr_t>(start) == -1) {  // lavapipe calls a failed mmap success
    fail(VKD_ERROR_OUT_OF_MEMORY, "The process has no address space left.");
  }
  block.mapped = static_cast<uint8_t*>(start);
}

// Nothing if no heap has room.
std::optional<Block> try_block(const Context& context, uint64_t size, Place place) {
  const DeviceApi& api = context.api();
  const PhysicalDevice& physical = context.physical();
  VkBufferCreateInfo info{VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO};
  info.size = size;
  info.usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
               VK_BUFFER_USAGE_TRANSFER_DST_BIT;
  Owned buffer = context.make(api.vkCreateBuffer, api.vkDestroyBuffer, &info);
  VkMemoryRequirements needs{};
  api.vkGetBufferMemoryRequirements(context.handle(), buffer.get(), &needs);

  for (const uint32_t type : memory_types(physical, needs, place)) {
    auto memory = try_memory(context, needs.size, type);
    if (!memory) continue;
    api.vkBindBufferMemory.checked(context.handle(), buffer.get(), memory->get(), 0);
    Block block{place, size, std::move(*memory), std::move(buffer)};
    const VkMemoryPropertyFlags flags = physical.memory.memoryTypes[type].propertyFlags;
    block.is_coherent = flags & kCoherent;
    // A software device uses its own memory through that address too, so it is checked.
    const bool is_software = physical.report.kind == DeviceKind::kSoftware;
    if (place == Place::kHost || (is_software && (flags & kVisible))) map_block(context, block);
    return block;
  }
  return std::nullopt;
}

std::optional<uint64_t> first_gap(const Block& block, uint64_t size) {
  uint64_t gap = 0;
  for (const auto [start, end] : block.taken) {
    if (start - gap >= size) return gap;
    gap = end;
  }
  return block.size - gap >= size ? std::optional(gap) : std::nullopt;
}

}  // namespace

void Allocation::flush() const { synchronize(&DeviceApi::vkFlushMappedMemoryRanges); }

void Allocation::invalidate() const { synchronize(&DeviceApi::vkInvalidateMappedMemoryRanges); }

void Allocation::synchronize(Function<PFN_vkFlushMappedMemoryRanges> DeviceApi::*function) const {
  if (block_->is_coherent) return;
  const Context& context = block_.get_deleter().allocator->context_;
  const VkMappedMemoryRange range{VK_STRUCTURE_TYPE_MAPPED_MEMORY_RANGE, nullptr,
                                  block_->memory.get(), offset(), size_};
  (context.api().*function).checked(context.handle(), 1, &range);
}

void Allocation::GiveBack::operator()(Block* block) const { allocator->give_back(*block, offset); }

Allocation Allocator::allocate(uint64_t size, Place place) {
  // This alignment is also the largest atom size of non-coherent memory.
  size = (std::max<uint64_t>(size, 1) + kBindingAlignment - 1) & ~(kBindingAlignment - 1);
  const auto take = [&](Block& block, uint64_t offset) {
    block.taken.emplace(offset, offset + size);
    return Allocation(*this, block, offset, size);
  };
  const std::lock_guard lock(mutex_);
  for (Block& block : blocks_) {
    if (block.place != place) continue;
    if (const auto offset = first_gap(block, size)) return take(block, *offset);
  }
  return take(add_block(size, place), 0);
}

Block& Allocator::add_block(uint64_t size, Place place) {
  const PhysicalDevice& physical = context_.physical();
  const uint64_t usual = usual_block_bytes(place);
  const uint64_t largest = physical.report.features.max_allocation_bytes;
  // What a large range leaves of a usual block would mostly go to waste.
  for (const uint64_t attempt : {size > usual / 2 ? size : usual, size}) {
    if (attempt <= largest && blocks_.size() < physical.most_allocations) {
      if (auto block = try_block(context_, attempt, place)) {
        return blocks_.emplace_back(std::move(*block));
      }
    }
    blocks_.remove_if([](const Block& each) { return each.taken.empty(); });
  }
  uint64_t held = 0;
  for (const Block& block : blocks_) held += block.size;
  fail(VKD_ERROR_OUT_OF_MEMORY, physical.report.name, " cannot allocate ", mebibytes(size), " of ",
       place == Place::kHost ? "host" : "device", " memory beside the ", mebibytes(held),
       " in use. Close other models, use smaller inputs, or export with precision='fp16'.");
}

void Allocator::give_back(Block& block, uint64_t offset) {
  if (!context_.may_release()) return;
  const std::lock_guard lock(mutex_);
  block.taken.erase(offset);
  if (!block.taken.empty()) return;
  // One usual block of each place is spared, since loading frees and allocates over and over.
  const Place place = block.place;
  bool has_spare = false;
  blocks_.remove_if([&](const Block& each) {
    if (each.place != place || !each.taken.empty()) return false;
    return each.size != usual_block_bytes(place) || std::exchange(has_spare, true);
  });
}

}  // namespace vkd
