#include "format/library.h"

#include <set>

#include "base/checksum.h"
#include "format/executable.h"
#include "format/needs.h"

namespace vkd {
namespace {

constexpr uint32_t kLibraryVersion = 2;
constexpr size_t kVersionAt = 4, kSizeAt = 8, kChecksumAt = 12, kHeaderBytes = 16;
constexpr uint32_t kSpirvMagic = 0x07230203;
constexpr size_t kSpirvHeaderWords = 5;

void check_pipeline(const stored::Library& library, const stored::Pipeline& pipeline) {
  const Span code = numbers(pick(library.modules(), pipeline.module_(), "module").spirv());
  if (code.size() <= kSpirvHeaderWords || code[0] != kSpirvMagic) damaged("a shader is no SPIR-V");
  const Span slots = numbers(pipeline.slots());
  if (slots.empty() || std::set(slots.begin(), slots.end()).size() < slots.size()) {
    damaged("a pipeline's slots are missing or repeated");
  }
}

void check_resident(const stored::Resident& resident) {
  const bool has_data = !string_of(resident.data_key()).empty();
  if (!is_resident(resident.kind()) || resident.size() > kMostBufferBytes ||
      resident.data_size() > resident.size() ||
      (resident.kind() == stored::BufferKind::WEIGHT && !has_data)) {
    damaged("the weight '", string_of(resident.name()), "' is impossible");
  }
}

void check_rung(const stored::Rung& rung) {
  if (!rung.needs()) damaged("a target does not say what it needs");
  for (const auto* resident : all(rung.residents())) check_resident(*resident);
  for (const auto* delegate : all(rung.delegates())) {
    const uint64_t variants = all(delegate->variants()).size();
    if (variants == 0 || numbers(delegate->keys()).size() != variants * delegate->key_length()) {
      damaged("a delegate's sizes do not match its executables");
    }
  }
}

}  // namespace

Library::Library(Contents contents) : contents_(aligned(std::move(contents))) {
  const Bytes bytes = contents_.bytes;
  const auto version = number_at<uint32_t>(bytes, kVersionAt);
  if (!has_tag(bytes, 0, "VKDN") || version == 0) damaged("its executables have no header");
  if (version > kLibraryVersion) {
    fail(VKD_ERROR_FORMAT, "The file's executables have version ", version,
         ", and this release reads up to ", kLibraryVersion, ". Upgrade libvkdelegate.");
  }
  const auto size = number_at<uint32_t>(bytes, kSizeAt);
  const auto checksum = number_at<uint32_t>(bytes, kChecksumAt);
  if (!fits(kHeaderBytes, size, bytes.size())) damaged("its executables are cut short");
  const Bytes body(bytes.data() + kHeaderBytes, size);
#ifndef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION  // no mutation would get past it
  if (crc32(body) != checksum) damaged("its executables do not match their checksum");
#endif
  identity_ = uint64_t{size} << 32 | checksum;
  root_ = &verified<stored::Library>(body, "VKDL", "its executables");
  for (const auto* pipeline : all(root_->pipelines())) check_pipeline(*root_, *pipeline);
  for (const auto* rung : all(root_->rungs())) check_rung(*rung);
}

const stored::Rung& Library::rung_for(const DeviceReport& device, std::string_view name) const {
  std::vector<std::string> objections;
  for (const auto* rung : all(root_->rungs())) {
    if (!name.empty() && name != string_of(rung->name())) continue;
    const std::string objection = objection_to(device, *rung->needs());
    if (objection.empty()) return *rung;
    objections.push_back(text(string_of(rung->name()), ": ", objection));
  }
  if (objections.empty()) {
    const auto name_of = [](const stored::Rung* rung) { return string_of(rung->name()); };
    fail(VKD_ERROR_UNSUPPORTED, "The file has no target '", name, "'. It has ",
         joined(all(root_->rungs()), ", ", name_of), ".");
  }
  fail(VKD_ERROR_UNSUPPORTED, device.name, " fits no target that was tried (",
       joined(objections, "; "),
       "). Export with native=[...] and the JSON that `vkdelegate-run --describe` prints on it.");
}

Trailer read_trailer(Bytes blob) {
  constexpr size_t kDelegateAt = 4, kKeyAt = 8, kKeyBytes = 50, kCheckedBytes = kKeyAt + kKeyBytes;
  const auto graph_bytes = number_at<uint32_t>(blob, kSizeAt);
  if (!has_tag(blob, 0, "VKDB") || !fits(kHeaderBytes, graph_bytes, blob.size())) {
    damaged("a delegate's header is wrong");
  }
  const size_t start = kHeaderBytes + graph_bytes;
  const Bytes trailer(blob.data() + start, blob.size() - start);
  if (!has_tag(trailer, 0, "VKDN")) not_native();
  const auto checksum = number_at<uint32_t>(trailer, kCheckedBytes);
  if (checksum != crc32({trailer.data(), kCheckedBytes})) damaged("a delegate's trailer is wrong");
  return {number_at<uint32_t>(trailer, kDelegateAt),
          std::string(trailer.begin() + kKeyAt, trailer.begin() + kCheckedBytes)};
}

void not_native() {
  fail(VKD_ERROR_UNSUPPORTED,
       "This file holds no executables, so it needs Python. Export it with native=True, "
       "and see that some of it runs on the GPU.");
}

void missing_weight(std::string_view key) {
  fail(VKD_ERROR_FORMAT, "The weight '", key,
       "' is not in the file. If the model has external weights, open it with its .ptd file.");
}

}  // namespace vkd
