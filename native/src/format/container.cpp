#include "format/container.h"

#include <flat_tensor_generated.h>
#include <program_generated.h>

#include "format/flat.h"
#include "format/library.h"

namespace vkd {
namespace {

constexpr size_t kIdentifierAt = 4, kHeaderAt = 8;
// Where each file's header holds the start of its segments.
constexpr size_t kProgramSegmentsAt = 24, kDataSegmentsAt = 32;

template <typename Root>
const Root& container_root(Bytes file, const char* identifier, const char* what) {
  if (!has_tag(file, kIdentifierAt, identifier)) {
    fail(VKD_ERROR_FORMAT, "This is not ", what, ". Check the path, or export it again.");
  }
  const Root& root = verified<Root>(file, identifier, what);
  if (root.version() != 0) {
    fail(VKD_ERROR_FORMAT, "The file has version ", root.version(),
         " of ExecuTorch's format, which this release cannot read.");
  }
  return root;
}

}  // namespace

Container::Container(Contents program, const std::vector<Contents>& data_files) {
  read_program(aligned(std::move(program)));
  for (const Contents& file : data_files) read_data(aligned(file));
}

Contents Container::weight(std::string_view key) const {
  const auto found = named_.find(key);
  if (found == named_.end()) missing_weight(key);
  return found->second;
}

void Container::read_program(const Contents& file) {
  const auto& root = container_root<executorch_flatbuffer::Program>(file.bytes, "ET12",
                                                                    "an ExecuTorch program (.pte)");
  for (const auto* plan : all(root.execution_plan())) {
    method_names_.push_back(string_of(plan->name()));
  }
  if (has_tag(file.bytes, kHeaderAt, "eh00")) {
    add_named_data(root, file, number_at<uint64_t>(file.bytes, kProgramSegmentsAt));
  }
  size_t libraries = 0;
  for (const auto& [key, contents] : named_) {
    if (key.substr(0, kLibraryKeyPrefix.size()) != kLibraryKeyPrefix) continue;
    library_ = contents;
    ++libraries;
  }
  if (libraries == 0) not_native();
  if (libraries > 1) {
    fail(VKD_ERROR_UNSUPPORTED,
         "The methods of this file were lowered separately. Export them together, or run it in "
         "ExecuTorch's runtime with libvkdelegate_executorch.");
  }
}

void Container::read_data(const Contents& file) {
  const auto& root = container_root<flat_tensor_flatbuffer::FlatTensor>(
      file.bytes, "FT01", "an ExecuTorch data file (.ptd)");
  if (!has_tag(file.bytes, kHeaderAt, "FH01")) damaged("the header of its .ptd is missing");
  add_named_data(root, file, number_at<uint64_t>(file.bytes, kDataSegmentsAt));
}

template <typename Root>
void Container::add_named_data(const Root& root, const Contents& file, uint64_t segments_start) {
  const size_t total = file.bytes.size();
  for (const auto* segment : all(root.segments())) {
    const bool is_inside =
        segments_start <= total && fits(segment->offset(), segment->size(), total - segments_start);
    if (segment->size() && !is_inside) damaged("it is cut short, at ", total, " bytes");
  }
  for (const auto* entry : all(root.named_data())) {
    const auto& segment = pick(root.segments(), entry->segment_index(), "segment");
    const uint64_t start = segment.size() ? segments_start + segment.offset() : 0;
    const Bytes bytes(file.bytes.data() + start, static_cast<size_t>(segment.size()));
    named_.emplace(string_of(entry->key()), Contents{bytes, file.owner});
  }
}

}  // namespace vkd
