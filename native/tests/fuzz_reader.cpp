// Reads all that the library would of a .pte, a .ptd, a delegate's blob or a bare library.
#include "format/container.h"
#include "format/needs.h"
#include "format/signature.h"
#include "format/tensor.h"

namespace {

constexpr size_t kMostOfEach = 8;  // tables may be shared, so a small file can list very many

void read_rung(const vkd::Library& library, const vkd::stored::Rung& rung) {
  using vkd::all;
  vkd::objection_to({"llvmpipe", vkd::DeviceKind::kSoftware}, *rung.needs());
  size_t count = 0;
  for (const auto* delegate : all(rung.delegates())) {
    if (++count > kMostOfEach) break;
    vkd::status_of(
        [&] { read_variant(library, rung, *delegate, delegate->variants()->size() - 1); });
  }
  for (uint32_t index = 0, packed = 0; index < all(rung.residents()).size(); ++index) {
    if (!rung.residents()->Get(index)->prepack()) continue;
    if (++packed > kMostOfEach) break;
    read_prepack(library, rung, index);
  }
  count = 0;
  for (const auto* method : all(library->methods())) {
    if (++count > kMostOfEach) break;
    const auto& delegate = vkd::pick(rung.delegates(), method->delegate(), "delegate");
    const vkd::Signature signature(*method, read_variant(library, rung, delegate, 0));
    std::vector<vkd_tensor> inputs;
    for (const vkd_port& port : vkd::Span(signature.info().inputs, signature.info().input_count)) {
      vkd_tensor& input = inputs.emplace_back(vkd_tensor{port.dtype, port.rank, {}, &port});
      std::copy_n(port.most, port.rank, input.shape);
      input.bytes = vkd::byte_size(input).value_or(0);  // which nothing reads
    }
    signature.check(inputs);
  }
}

void read_file(const vkd::Contents& file) {
  if (vkd::has_tag(file.bytes, 0, "VKDB")) {
    vkd::read_trailer(file.bytes);
    return;
  }
  vkd::Contents stored = file;
  if (!vkd::has_tag(file.bytes, 0, "VKDN")) {
    // A .ptd may follow the .pte.
    const std::string_view whole(reinterpret_cast<const char*>(file.bytes.data()),
                                 file.bytes.size());
    std::vector<vkd::Contents> data;
    if (const size_t at = whole.find("FT01FH01", 4); at != std::string_view::npos) {
      data.push_back({{file.bytes.data() + at - 4, file.bytes.size() - at + 4}});
    }
    stored = vkd::Container(file, data).library();
  }
  const vkd::Library library(stored);
  size_t count = 0;
  for (const auto* rung : vkd::all(library->rungs())) {
    if (++count > kMostOfEach) break;
    vkd::status_of([&] { read_rung(library, *rung); });
  }
  library.rung_for({}, "");
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (vkd::status_of([&] { read_file({{data, size}}); }) == VKD_ERROR_INTERNAL) std::abort();
  return 0;
}
