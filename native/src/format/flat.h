// What FlatBuffers' verifier leaves to its user: absent fields, indices, and aligned elements.
#pragma once

#include <flatbuffers/flatbuffers.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>

#include "base/error.h"
#include "base/span.h"

static_assert(FLATBUFFERS_LITTLEENDIAN, "Files are read in place.");

namespace vkd {

template <typename Root>
const Root& verified(Bytes bytes, const char* identifier, const char* what) {
  const size_t size = std::min<size_t>(bytes.size(), FLATBUFFERS_MAX_BUFFER_SIZE - 1);
  flatbuffers::Verifier verifier(bytes.data(), size);
  if (!verifier.VerifyBuffer<Root>(identifier)) damaged("the tables of ", what, " are broken");
  return *flatbuffers::GetRoot<Root>(bytes.data());
}

// An absent vector is an empty one.
template <typename T>
const flatbuffers::Vector<T>& all(const flatbuffers::Vector<T>* items) {
  alignas(8) static constexpr std::array<flatbuffers::uoffset_t, 2> kEmpty{};
  return items ? *items : *reinterpret_cast<const flatbuffers::Vector<T>*>(kEmpty.data());
}

template <typename T>
const auto& pick(const flatbuffers::Vector<T>* items, uint64_t index, const char* what) {
  const size_t count = all(items).size();
  if (index >= count) damaged("it refers to ", what, " ", index, ", but has ", count);
  return *items->Get(static_cast<flatbuffers::uoffset_t>(index));
}

template <typename T>
Span<T> numbers(const flatbuffers::Vector<T>* items) {
  if (all(items).empty()) return {};
  if (reinterpret_cast<uintptr_t>(items->Data()) % alignof(T)) damaged("a list is misaligned");
  return {items->data(), items->size()};
}

// It is followed by a zero.
inline std::string_view string_of(const flatbuffers::String* string) {
  return string ? string->string_view() : "";
}

// The number at `offset`, which need not be aligned.
template <typename T>
T number_at(Bytes bytes, size_t offset) {
  if (!fits(offset, sizeof(T), bytes.size())) damaged("it ends within a header");
  T number;
  std::memcpy(&number, bytes.data() + offset, sizeof number);
  return number;
}

inline bool has_tag(Bytes bytes, size_t offset, std::string_view tag) {
  return fits(offset, tag.size(), bytes.size()) &&
         std::memcmp(bytes.data() + offset, tag.data(), tag.size()) == 0;
}

}  // namespace vkd
