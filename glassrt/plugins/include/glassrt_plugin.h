/* The C ABI of a GlassRT plugin library. See docs/plugins.md. */
#ifndef GLASSRT_PLUGIN_H
#define GLASSRT_PLUGIN_H

#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define GLASSRT_PLUGIN_ABI 1
#define GLASSRT_EXPORT __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* The numbers are those of ONNX's TensorProto.DataType. */
enum {
  GLASSRT_ABSENT = 0, /* an optional input that the node leaves out */
  GLASSRT_FLOAT32 = 1,
  GLASSRT_UINT8 = 2,
  GLASSRT_INT8 = 3,
  GLASSRT_UINT16 = 4,
  GLASSRT_INT16 = 5,
  GLASSRT_INT32 = 6,
  GLASSRT_INT64 = 7,
  GLASSRT_BOOL = 9,
  GLASSRT_FLOAT16 = 10,
  GLASSRT_FLOAT64 = 11,
  GLASSRT_UINT32 = 12,
  GLASSRT_UINT64 = 13,
  GLASSRT_BFLOAT16 = 16
};

typedef struct {
  void* data; /* aligned to 16 bytes */
  int32_t dtype;
  int32_t rank;
  const int64_t* shape;   /* in the model's order of axes, whatever the layout */
  const int64_t* strides; /* in elements */
} GlassRTTensor;

/* One of the three pointers is set, to `count` items. A scalar has one. Text ends with a zero
   that is not counted, and a list of strings has a zero after each. */
typedef struct {
  const char* name;
  int64_t count;
  const int64_t* ints;
  const double* floats;
  const char* text;
} GlassRTAttribute;

/* It and all that it points to on the host last only for the call. */
typedef struct {
  int32_t abi;
  int32_t input_count;
  int32_t output_count;
  int32_t attribute_count;
  const char* op_type;
  const GlassRTTensor* inputs;
  const GlassRTTensor* outputs;
  const GlassRTAttribute* attributes;
  void* workspace;
  int64_t workspace_bytes;
  void* stream; /* a cudaStream_t */
  char* error;  /* room for a message, to go with a status other than 0 */
  int64_t error_bytes;
} GlassRTCall;

/* JSON that describes the library's operator, or a list of them. A library without it needs a
   Python file to describe it. */
GLASSRT_EXPORT const char* glassrt_plugin_describe(void);

/* Queues the work on call->stream, with tensors in GPU memory. Several threads may call it. */
GLASSRT_EXPORT int glassrt_plugin_enqueue(const GlassRTCall* call);

/* Optional. Computes the same in host memory, in the first format: the reference. */
GLASSRT_EXPORT int glassrt_plugin_compute(const GlassRTCall* call);

/* Optional. Makes the inputs valid, in place: in host memory, in the first format. Floats come
   standard normal, and integers zero. */
GLASSRT_EXPORT int glassrt_plugin_sample(const GlassRTCall* call);

/* NULL if there is no such attribute. */
static inline const GlassRTAttribute* glassrt_attribute(const GlassRTCall* call, const char* name) {
  for (int32_t i = 0; i < call->attribute_count; i++)
    if (!strcmp(call->attributes[i].name, name)) return &call->attributes[i];
  return NULL;
}

static inline int64_t glassrt_size(const GlassRTTensor* tensor) {
  int64_t size = tensor->dtype != GLASSRT_ABSENT;
  for (int32_t axis = 0; axis < tensor->rank; axis++) size *= tensor->shape[axis];
  return size;
}

/* As in `return glassrt_fail(call, "...")`. */
static inline int glassrt_fail(const GlassRTCall* call, const char* message) {
  snprintf(call->error, (size_t)call->error_bytes, "%s", message);
  return 1;
}

#ifdef __cplusplus
}
#endif
#endif
