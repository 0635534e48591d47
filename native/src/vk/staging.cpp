#include "vk/staging.h"

#include <algorithm>
#include <cstring>

namespace vkd {

void Uploader::copy(Bytes bytes, const Allocation& target) {
  constexpr uint64_t kStagingBytes = 4 << 20;
  if (!staging_.size()) staging_ = device_.memory.allocate(kStagingBytes, Place::kHost);
  for (size_t done = 0; done < bytes.size();) {
    if (used_ == kStagingBytes) send();
    const size_t size = std::min(bytes.size() - done, static_cast<size_t>(kStagingBytes - used_));
    std::memcpy(staging_.data() + used_, bytes.data() + done, size);
    const VkBufferCopy region{staging_.offset() + used_, target.offset() + done, size};
    device_.context.api().vkCmdCopyBuffer(commands(), staging_.buffer(), target.buffer(), 1,
                                          &region);
    used_ += size;
    done += size;
  }
}

void Uploader::clear(const Allocation& target) {
  device_.context.api().vkCmdFillBuffer(commands(), target.buffer(), target.offset(), target.size(),
                                        0);
}

void Uploader::send() {
  if (!commands_) return;
  if (used_) staging_.flush();
  commands_->finish();
  lane_.execute({&*commands_, 1});
  commands_.reset();
  used_ = 0;
}

VkCommandBuffer Uploader::commands() {
  if (!commands_) commands_ = lane_.begin();
  return commands_->get();
}

}  // namespace vkd
