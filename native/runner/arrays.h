// From words of the command line to tensors, and from tensors to files and to the screen.
#pragma once

#include <vkdelegate.h>

#include <memory>
#include <string>

namespace vkd::runner {

struct Array {
  vkd_tensor tensor;
  std::shared_ptr<const void> owner;
};

Array read_input(const std::string& word, const vkd_port& port);

void check_output_path(const std::string& path);

// The file appears whole or not at all.
void write_output(const std::string& path, const vkd_tensor& tensor);

// The first few elements.
std::string preview(const vkd_tensor& tensor);

}  // namespace vkd::runner
