// An ExecuTorch backend that forwards to Python. `native.py` declares the same C interface.

#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>
#include <executorch/runtime/platform/runtime.h>

#include <cstdint>

using namespace executorch::runtime;

namespace {

enum Kind : int32_t { OTHER, TENSOR, INT, DOUBLE, BOOL };

struct Argument {
  Kind kind;
  int32_t scalar_type;
  int64_t rank;
  const int32_t* sizes;
  const uint8_t* dim_order;
  void* data;
  int64_t integer;
  double real;
};

// `init` returns a handle and `execute` returns true, or either returns zero after a failure.
struct Callbacks {
  void* (*init)(const char* backend, const void* program, const void* blob, size_t size,
                const NamedDataMap* named_data);
  bool (*execute)(void* handle, EValue** arguments, size_t count);
  void (*destroy)(void* handle);
  int (*is_running)();  // Py_IsInitialized
};

Callbacks connected;

// Null once the interpreter has run its exit handlers, when calling into it would crash.
const Callbacks* callbacks() { return connected.is_running() ? &connected : nullptr; }

class ForwardingBackend final : public BackendInterface {
 public:
  explicit ForwardingBackend(const char* name) : name_(name) {}

  bool is_available() const override { return callbacks() != nullptr; }

  Result<DelegateHandle*> init(BackendInitContext& context, FreeableBuffer* blob,
                               ArrayRef<CompileSpec>) const override {
    const Callbacks* python = callbacks();
    // The methods of one program share an allocator, and nothing else that a backend sees.
    const void* program = context.get_runtime_allocator();
    void* handle = python ? python->init(name_, program, blob->data(), blob->size(),
                                         context.get_named_data_map())
                          : nullptr;
    blob->Free();
    if (!handle) return Error::DelegateInvalidCompatibility;
    return handle;
  }

  Error execute(BackendExecutionContext&, DelegateHandle* handle,
                Span<EValue*> arguments) const override {
    const Callbacks* python = callbacks();
    const bool done = python && python->execute(handle, arguments.data(), arguments.size());
    return done ? Error::Ok : Error::Internal;
  }

  void destroy(DelegateHandle* handle) const override {
    if (const Callbacks* python = callbacks()) python->destroy(handle);
  }

 private:
  const char* name_;
};

}  // namespace

extern "C" {

// Comes before any backend is registered.
void vkdelegate_connect(const Callbacks* python) { connected = *python; }

// `name` must live as long as the process, as the backend does.
bool vkdelegate_register(const char* name) {
  runtime_init();
  return register_backend({name, new ForwardingBackend(name)}) == Error::Ok;
}

// Shows `receive` the bytes under `key`, if there are any.
void vkdelegate_read(const NamedDataMap* named_data, const char* key,
                     void (*receive)(const void* data, size_t size)) {
  if (!named_data) return;
  Result<FreeableBuffer> buffer = named_data->get_data(key);
  if (buffer.ok()) receive(buffer->data(), buffer->size());
}

void vkdelegate_get(const EValue* value, Argument* out) {
  *out = {};
  if (value->isTensor()) {
    const auto& tensor = value->toTensor();
    out->kind = TENSOR;
    out->scalar_type = static_cast<int32_t>(tensor.scalar_type());
    out->rank = tensor.dim();
    out->sizes = tensor.sizes().data();
    out->dim_order = tensor.dim_order().data();
    out->data = tensor.mutable_data_ptr();
  } else if (value->isInt()) {
    out->kind = INT;
    out->integer = value->toInt();
  } else if (value->isBool()) {
    out->kind = BOOL;
    out->integer = value->toBool();
  } else if (value->isDouble()) {
    out->kind = DOUBLE;
    out->real = value->toDouble();
  }
}

// Stores a scalar, or gives a tensor its sizes. False if the tensor has no room for them.
bool vkdelegate_set(EValue* value, const Argument* in) {
  switch (in->kind) {
    case TENSOR:
      return resize_tensor(value->toTensor(),
                           ArrayRef<int32_t>(in->sizes, static_cast<size_t>(in->rank))) == Error::Ok;
    case INT:
      *value = EValue(in->integer);
      return true;
    case BOOL:
      *value = EValue(in->integer != 0);
      return true;
    case DOUBLE:
      *value = EValue(in->real);
      return true;
    default:
      return false;
  }
}

}  // extern "C"
