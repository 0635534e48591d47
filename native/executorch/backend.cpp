// Registers VkDelegateBackend with ExecuTorch's runtime, when this library is linked or loaded.
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/platform/log.h>

#include <cstdio>

#include "runtime/delegate.h"
#include "values.h"

namespace vkd {
namespace {

namespace et = executorch::runtime;

Contents named_data(const et::NamedDataMap* store, std::string_view key) {
  if (!store) missing_weight(key);
  et::Result<et::FreeableBuffer> found = store->get_data(std::string(key).c_str());
  if (!found.ok()) missing_weight(key);
  const auto owner = std::make_shared<et::FreeableBuffer>(std::move(found.get()));
  return {{static_cast<const uint8_t*>(owner->data()), owner->size()}, owner};
}

// The methods of one of ExecuTorch's programs share an allocator, and nothing else that we see.
std::shared_ptr<Program> join_program(et::BackendInitContext& context,
                                      const std::string& library_key) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, std::string>, std::weak_ptr<Program>> programs;
  const std::lock_guard lock(mutex);
  const void* allocator = context.get_runtime_allocator();
  std::shared_ptr<Session> session;
  for (auto each = programs.begin(); each != programs.end();) {
    auto program = each->second.lock();
    if (program && each->first.first == allocator) {
      if (each->first.second == library_key) return program;
      session = program->session;
    }
    each = program ? std::next(each) : programs.erase(each);
  }
  auto program = std::make_shared<Program>(
      Library(named_data(context.get_named_data_map(), library_key)), vkd_options{}, session);
  programs[{allocator, library_key}] = program;
  return program;
}

class Handle {
 public:
  Handle(et::BackendInitContext& context, const Trailer& trailer)
      : program_(join_program(context, trailer.library_key)) {
    const et::NamedDataMap* store = context.get_named_data_map();
    const auto turn = program_->session->take_turn();
    auto delegate = std::make_unique<Delegate>(
        *program_, trailer.delegate,
        [store](std::string_view key) { return named_data(store, key); });
    delegate->prepare();
    inputs_.resize(delegate->example().inputs.size());
    scratch_.resize(inputs_.size() + delegate->example().outputs.size());
    delegate_ = std::move(delegate);
  }
  ~Handle() {
    const std::lock_guard turn(program_->session->mutex);
    delegate_.reset();
  }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;

  void execute(et::Span<et::EValue*> arguments) {
    const std::vector<Port>& outputs = delegate_->example().outputs;
    if (arguments.size() != inputs_.size() + outputs.size()) damaged("it calls a delegate wrongly");
    const auto turn = program_->session->take_turn();
    for (size_t at = 0; at < inputs_.size(); ++at)
      inputs_[at] = load_value(*arguments[at], scratch_[at]);
    const Span results = delegate_->run(inputs_);
    for (size_t at = 0; at < results.size(); ++at) {
      const size_t place = inputs_.size() + at;
      if (outputs[at].is_number) {
        store_number(results[at], *arguments[place]);
      } else {
        store_tensor(results[at], *arguments[place], scratch_[place]);
      }
    }
  }

 private:
  std::shared_ptr<Program> program_;
  std::unique_ptr<Delegate> delegate_;
  std::vector<vkd_tensor> inputs_;
  std::vector<std::vector<uint8_t>> scratch_;  // for each argument
};

et::Error reported(vkd_status status) {
  if (status == VKD_OK) return et::Error::Ok;
  // ExecuTorch's own log is compiled out of release builds, and cuts messages short.
  std::fprintf(stderr, "vkdelegate: %s\n", last_error());
  ET_LOG(Error, "vkdelegate: %s", last_error());
  switch (status) {
    case VKD_ERROR_FORMAT: return et::Error::InvalidProgram;
    case VKD_ERROR_INPUT: return et::Error::InvalidArgument;
    case VKD_ERROR_UNSUPPORTED: return et::Error::DelegateInvalidCompatibility;
    case VKD_ERROR_OUT_OF_MEMORY: return et::Error::MemoryAllocationFailed;
    default: return et::Error::Internal;
  }
}

class Backend final : public et::BackendInterface {
 public:
  bool is_available() const override { return true; }

  et::Result<et::DelegateHandle*> init(et::BackendInitContext& context, et::FreeableBuffer* blob,
                                       et::ArrayRef<et::CompileSpec> /*specs*/) const override {
    et::DelegateHandle* handle = nullptr;
    const vkd_status status = status_of([&] {
      handle = new Handle(context,
                          read_trailer({static_cast<const uint8_t*>(blob->data()), blob->size()}));
    });
    blob->Free();
    if (status != VKD_OK) return reported(status);
    return handle;
  }

  et::Error execute(et::BackendExecutionContext& /*context*/, et::DelegateHandle* handle,
                    et::Span<et::EValue*> arguments) const override {
    return reported(status_of([&] { static_cast<Handle*>(handle)->execute(arguments); }));
  }

  void destroy(et::DelegateHandle* handle) const override { delete static_cast<Handle*>(handle); }
};

// It is never destroyed, since a program may outlive this library's statics.
[[maybe_unused]] const et::Error kRegistration =
    et::register_backend({"VkDelegateBackend", new Backend});

}  // namespace
}  // namespace vkd
