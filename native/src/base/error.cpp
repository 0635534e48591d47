#include "base/error.h"

#include <array>
#include <cstdio>
#include <new>

namespace vkd {
namespace {

// Of a fixed size, so that running out of memory can be reported.
thread_local std::array<char, 2048> last_message;

vkd_status record(vkd_status status, const char* message, const char* advice = "") {
  std::snprintf(last_message.data(), last_message.size(), "%s%s", message, advice);
  for (char& each : last_message) each = plain(each);
  return status;
}

}  // namespace

vkd_status record_failure() noexcept {
  constexpr const char* kReport = ". This is a bug in vkdelegate: please report it.";
  try {
    throw;
  } catch (const Error& error) {
    return record(error.status(), error.what());
  } catch (const std::bad_alloc&) {
    return record(VKD_ERROR_OUT_OF_MEMORY, "The host ran out of memory.");
  } catch (const std::exception& error) {
    return record(VKD_ERROR_INTERNAL, error.what(), kReport);
  } catch (...) {
    return record(VKD_ERROR_INTERNAL, "An unknown exception", kReport);
  }
}

const char* last_error() noexcept { return last_message.data(); }

}  // namespace vkd
