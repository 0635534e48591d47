/* Runs files that vkdelegate exported with `native=True` on a Vulkan device, with no Python.
 *
 * Such a file holds shaders, which are code: trust it as you would a shared library. Everything
 * around them is checked, so a damaged or truncated file gets an error.
 *
 * Any thread may call any function. Calls on one model take turns, and different models run side by
 * side. No thread may use a model or a `vkd_results` while another closes or fills it.
 */
#ifndef VKDELEGATE_H
#define VKDELEGATE_H

#include <stddef.h>
#include <stdint.h>

#if defined(_WIN32) && defined(VKD_BUILDING_SHARED)
#define VKD_API __declspec(dllexport)
#elif defined(VKD_BUILDING_SHARED)
#define VKD_API __attribute__((visibility("default")))
#else
#define VKD_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Failures ---- */

typedef enum vkd_status {
  VKD_OK = 0,
  VKD_ERROR_FORMAT = 1,      /* a file is missing, damaged, or from a later release */
  VKD_ERROR_INPUT = 2,       /* the arguments do not fit, or the model met a bad index in them */
  VKD_ERROR_UNSUPPORTED = 3, /* the file was not compiled for this device, or needs CPU kernels */
  VKD_ERROR_DEVICE = 4,      /* there is no usable device, or its driver reported a failure */
  VKD_ERROR_OUT_OF_MEMORY = 5,
  VKD_ERROR_DEVICE_LOST = 6, /* close the model, and open it again */
  VKD_ERROR_INTERNAL = 7     /* a bug of this library's */
} vkd_status;

/* Why this thread's last failed call failed, in UTF-8. It is valid until the next one does. */
VKD_API const char* vkd_last_error(void);

/* The release, such as "0.1.0". */
VKD_API const char* vkd_version(void);

/* ---- Values ---- */

/* The numbers are those of ExecuTorch's ScalarType. */
typedef enum vkd_dtype {
  VKD_UINT8 = 0,
  VKD_INT8 = 1,
  VKD_INT16 = 2,
  VKD_INT32 = 3,
  VKD_INT64 = 4,
  VKD_FLOAT16 = 5,
  VKD_FLOAT32 = 6,
  VKD_FLOAT64 = 7,
  VKD_COMPLEX64 = 9, /* the real part, and then the imaginary one */
  VKD_COMPLEX128 = 10,
  VKD_BOOL = 11, /* a byte each; any but 0 is true */
  VKD_BFLOAT16 = 15
} vkd_dtype;

/* Such as "float32". NULL for a number that is no type. */
VKD_API const char* vkd_dtype_name(int32_t dtype);

/* The bytes in one element. */
VKD_API size_t vkd_dtype_size(int32_t dtype);

#define VKD_MAX_RANK 16

/* A tensor with row-major elements. A number is one of rank 0: int64, float64 or bool. */
typedef struct vkd_tensor {
  int32_t dtype; /* a vkd_dtype */
  uint32_t rank;
  int64_t shape[VKD_MAX_RANK];
  const void* data;
  size_t bytes; /* at `data`: exactly those of the elements */
} vkd_tensor;

/* ---- Models ---- */

typedef struct vkd_model vkd_model;

/* Start with zeros, which are the defaults. Paths are UTF-8. */
typedef struct vkd_options {
  /* An index, or part of a name. By default VKDELEGATE_DEVICE, or else the most capable kind. */
  const char* device;
  /* The name of one of the file's targets. By default VKDELEGATE_TARGET, or else the first that
   * the device satisfies. */
  const char* target;
  /* Where compiled pipelines are kept; "" is nowhere. By default VKDELEGATE_CACHE, or else the
   * user's cache folder. An Android app has none, and should pass its own. */
  const char* cache_folder;
} vkd_options;

/* The contents of a file. They must stay, unchanged, until the model is closed. */
typedef struct vkd_memory {
  const void* data;
  size_t bytes;
} vkd_memory;

/* Opens a .pte, with the .ptd files that hold its weights, if any. `options` may be NULL.
 * The files are mapped: replace them by renaming, never by writing over them. */
VKD_API vkd_status vkd_open(const char* path, const char* const* data_paths, size_t data_count,
                            const vkd_options* options, vkd_model** model);

/* The same, from memory. Contents that are not aligned to 16 bytes are copied. */
VKD_API vkd_status vkd_open_memory(vkd_memory program, const vkd_memory* data, size_t data_count,
                                   const vkd_options* options, vkd_model** model);

/* Frees all that the model holds. NULL is allowed. */
VKD_API void vkd_close(vkd_model* model);

/* An input or an output. */
typedef struct vkd_port {
  const char* name;
  int32_t dtype; /* a vkd_dtype */
  uint32_t rank;
  int64_t least[VKD_MAX_RANK]; /* each size lies between these; for outputs they are a guide */
  int64_t most[VKD_MAX_RANK];
} vkd_port;

/* Nested arguments and results are flattened, and arguments that export fixed are left out. Inputs
 * are never written: the new contents of those that the model changes in place are further outputs,
 * which come last and have their names. */
typedef struct vkd_method {
  const char* name;
  const vkd_port* inputs;
  size_t input_count;
  const vkd_port* outputs;
  size_t output_count;
} vkd_method;

typedef struct vkd_model_info {
  const char* device; /* its name */
  const char* target; /* the one that was chosen */
  const vkd_method* methods;
  size_t method_count;
} vkd_model_info;

/* It is valid until the model is closed. */
VKD_API const vkd_model_info* vkd_info(const vkd_model* model);

/* NULL if the model has no method of this name, or only ExecuTorch's runtime can run it. `vkd_run`
 * tells those apart, as VKD_ERROR_INPUT and VKD_ERROR_UNSUPPORTED. */
VKD_API const vkd_method* vkd_find_method(const vkd_model* model, const char* name);

/* ---- Calls ---- */

/* Holds the outputs of a call. Use it again, and later calls allocate nothing. */
typedef struct vkd_results vkd_results;

/* Calls a method. `*results` is NULL, and then gets a new holder, or is one to fill again. Free it
 * even after a failure, which leaves it as it was. Its tensors may be among the inputs.
 *
 * The first call puts the weights on the device, and the first with each set of shapes records its
 * commands. State, such as a KV cache, lasts between calls, and all methods share it. */
VKD_API vkd_status vkd_run(vkd_model* model, const char* method, const vkd_tensor* inputs,
                           size_t input_count, vkd_results** results);

/* NULL past the last output. It is valid until the holder is filled again or freed. */
VKD_API const vkd_tensor* vkd_result(const vkd_results* results, size_t index);

/* NULL is allowed. */
VKD_API void vkd_free_results(vkd_results* results);

/* Gives the model's state its first contents again, and starts its random numbers over. */
VKD_API vkd_status vkd_reset_state(vkd_model* model);

/* Starts the model's random numbers over from this seed, and leaves its other state alone. Until
 * then the seed is VKDELEGATE_SEED, or else a new one for each model that is opened. */
VKD_API vkd_status vkd_seed(vkd_model* model, uint64_t seed);

/* ---- Devices ---- */

/* What a device reports, as JSON that `native=[...]` takes at export. `device` is as in
 * `vkd_options`. The text is valid until this thread calls this again. */
VKD_API vkd_status vkd_describe_device(const char* device, const char** json);

#ifdef __cplusplus
}
#endif

#endif
