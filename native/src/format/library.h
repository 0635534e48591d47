// What `native=` stores in a file. vkdelegate/format/native.fbs describes it.
#pragma once

#include <native_generated.h>

#include <string_view>

#include "base/contents.h"
#include "format/device_report.h"
#include "format/flat.h"

namespace vkd {

namespace stored {
using namespace vkdelegate::native;
using vkdelegate::BufferKind;
using vkdelegate::Constant;
}  // namespace stored

constexpr std::string_view kLibraryKeyPrefix = "vkdelegate.native/";

// Its tables are checked here, and each tape when it is read.
class Library {
 public:
  explicit Library(Contents contents);

  const stored::Library* operator->() const { return root_; }
  uint64_t identity() const { return identity_; }

  // The rung of this name, or without one, the first whose needs the device meets.
  const stored::Rung& rung_for(const DeviceReport& device, std::string_view name) const;

 private:
  Contents contents_;
  const stored::Library* root_;
  uint64_t identity_;
};

// Where the blob of one of ExecuTorch's delegates points.
struct Trailer {
  uint32_t delegate;
  std::string library_key;
};

Trailer read_trailer(Bytes blob);

[[noreturn]] void not_native();
[[noreturn]] void missing_weight(std::string_view key);

}  // namespace vkd
