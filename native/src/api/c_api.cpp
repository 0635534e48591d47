// The edge of the library: no exception and no null pointer gets past it.
#include <vkdelegate.h>

#include "api/model.h"
#include "base/system.h"
#include "format/tensor.h"

struct vkd_model : vkd::Model {
  using Model::Model;
};

// A call fills the spare and then swaps, so that its inputs may be the last call's outputs.
struct vkd_results {
  vkd::Outputs latest;
  vkd::Outputs spare;
};

namespace {

template <typename T>
T* given(T* pointer, const char* name) {
  if (!pointer) vkd::fail(VKD_ERROR_INPUT, "The argument '", name, "' is NULL.");
  return pointer;
}

template <typename T>
vkd::Span<T> given(const T* items, size_t count, const char* name) {
  return {count ? given(items, name) : nullptr, count};
}

template <typename File, typename Read>
vkd_status open_model(File program, const File* data, size_t data_count, const vkd_options* options,
                      vkd_model** model, const Read& read) {
  return vkd::status_of([&] {
    *given(model, "model") = nullptr;
    std::vector<vkd::Contents> data_files;
    for (const File& file : given(data, data_count, "data")) data_files.push_back(read(file));
    *model = new vkd_model({read(program), data_files}, options ? *options : vkd_options{});
  });
}

}  // namespace

const char* vkd_last_error() { return vkd::last_error(); }

const char* vkd_version() { return VKD_VERSION; }

const char* vkd_dtype_name(int32_t dtype) {
  const vkd::ElementType* type = vkd::element_type(dtype);
  return type ? type->name : nullptr;
}

size_t vkd_dtype_size(int32_t dtype) {
  const vkd::ElementType* type = vkd::element_type(dtype);
  return type ? type->bytes : 0;
}

vkd_status vkd_open(const char* path, const char* const* data_paths, size_t data_count,
                    const vkd_options* options, vkd_model** model) {
  return open_model(path, data_paths, data_count, options, model,
                    [](const char* each) { return vkd::map_file(given(each, "path")); });
}

vkd_status vkd_open_memory(vkd_memory program, const vkd_memory* data, size_t data_count,
                           const vkd_options* options, vkd_model** model) {
  return open_model(program, data, data_count, options, model, [](vkd_memory each) {
    return vkd::Contents{given(static_cast<const uint8_t*>(each.data), each.bytes, "data")};
  });
}

void vkd_close(vkd_model* model) { delete model; }

const vkd_model_info* vkd_info(const vkd_model* model) { return model ? &model->info() : nullptr; }

const vkd_method* vkd_find_method(const vkd_model* model, const char* name) {
  if (!model || !name) return nullptr;
  for (const vkd_method& method : vkd::Span(model->info().methods, model->info().method_count)) {
    if (std::string_view(method.name) == name) return &method;
  }
  return nullptr;
}

vkd_status vkd_run(vkd_model* model, const char* method, const vkd_tensor* inputs,
                   size_t input_count, vkd_results** results) {
  return vkd::status_of([&] {
    vkd_results*& holder = *given(results, "results");
    if (!holder) holder = new vkd_results;
    given(model, "model")
        ->run(given(method, "method"), given(inputs, input_count, "inputs"), holder->spare);
    std::swap(holder->latest, holder->spare);
  });
}

const vkd_tensor* vkd_result(const vkd_results* results, size_t index) {
  const bool exists = results && index < results->latest.tensors.size();
  return exists ? &results->latest.tensors[index] : nullptr;
}

void vkd_free_results(vkd_results* results) { delete results; }

vkd_status vkd_reset_state(vkd_model* model) {
  return vkd::status_of([&] { given(model, "model")->reset_state(); });
}

vkd_status vkd_seed(vkd_model* model, uint64_t seed) {
  return vkd::status_of([&] { given(model, "model")->seed(seed); });
}

vkd_status vkd_describe_device(const char* device, const char** json) {
  return vkd::status_of([&] {
    thread_local std::string description;
    description = to_json(vkd::open_device(device)->context.physical().report);
    *given(json, "json") = description.c_str();
  });
}
