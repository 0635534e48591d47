// ExecuTorch's containers, .pte and .ptd. All that we need of them is their named data.
#pragma once

#include <map>
#include <string_view>
#include <vector>

#include "base/contents.h"

namespace vkd {

class Container {
 public:
  Container(Contents program, const std::vector<Contents>& data_files);

  Contents library() const { return library_; }
  const std::vector<std::string_view>& method_names() const { return method_names_; }
  Contents weight(std::string_view key) const;

 private:
  void read_program(const Contents& file);
  void read_data(const Contents& file);

  template <typename Root>
  void add_named_data(const Root& root, const Contents& file, uint64_t segments_start);

  std::map<std::string_view, Contents> named_;
  std::vector<std::string_view> method_names_;
  Contents library_;
};

}  // namespace vkd
