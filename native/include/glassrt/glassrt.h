/* libglassrt: runs GlassRT's engine files with no Python. See docs/cpp.md.

   An engine may be shared by threads. A context is for one thread at a time, and its runs must not
   overlap. No function throws. One that fails gives a status other than GLASSRT_OK, and
   glassrt_last_error() then has the cause. */
#ifndef GLASSRT_GLASSRT_H
#define GLASSRT_GLASSRT_H

#include <stddef.h>
#include <stdint.h>

#include "glassrt_plugin.h"

#ifdef __cplusplus
extern "C" {
#endif

#define GLASSRT_MAX_RANK 16

/* More element types than plugins get. The numbers are ONNX's too. */
enum {
  GLASSRT_FLOAT8_E4M3FN = 17,
  GLASSRT_FLOAT8_E4M3FNUZ = 18,
  GLASSRT_FLOAT8_E5M2 = 19,
  GLASSRT_FLOAT8_E5M2FNUZ = 20,
  GLASSRT_UINT4 = 21, /* an element of fewer than 8 bits has a byte to itself */
  GLASSRT_INT4 = 22,
  GLASSRT_FLOAT4_E2M1 = 23,
  GLASSRT_FLOAT8_E8M0 = 24,
  GLASSRT_UINT2 = 25,
  GLASSRT_INT2 = 26
};

typedef enum {
  GLASSRT_OK = 0,
  GLASSRT_ERROR_FILE = 1,         /* unreadable, damaged, or not an engine */
  GLASSRT_ERROR_NEEDS_PYTHON = 2, /* such as a rebuild. The message gives the command */
  GLASSRT_ERROR_INPUT = 3,        /* an argument, a shape, or data that a kernel found wrong */
  GLASSRT_ERROR_ROOM = 4,         /* see glassrt_context_wait */
  GLASSRT_ERROR_DEVICE = 5,
  GLASSRT_ERROR_OUT_OF_MEMORY = 6,
  GLASSRT_ERROR_PLUGIN = 7,
  GLASSRT_ERROR_INTERNAL = 8
} GlassRTStatus;

typedef struct GlassRTEngine GlassRTEngine;
typedef struct GlassRTContext GlassRTContext;

typedef struct {
  int32_t rank;
  int64_t dims[GLASSRT_MAX_RANK];
} GlassRTShape;

/* Of this thread's last call that failed. It lasts until the next one that fails. */
GLASSRT_EXPORT const char* glassrt_last_error(void);
GLASSRT_EXPORT const char* glassrt_version(void);

/* ---- Plugins' host code, which no engine file holds ---- */

/* A step that calls host code. It and what it points to last as long as the engine. */
typedef struct {
  const char* node;
  const char* op_type;
  const char* domain;
  const char* code;   /* what the plan calls, such as "library" or "python" */
  const char* format; /* the one that won at build time */
  const char* file;   /* where the plugin came from, for people */
  int32_t input_count;
  int32_t output_count;
  int32_t attribute_count;
  const GlassRTAttribute* attributes;
} GlassRTPluginNode;

/* Supplies host code. Each function that gives an int gives 0 for success, or else writes a
   message to `error`. All but `open` and `enqueue` may be NULL. */
typedef struct {
  void* user;
  /* Once for each step, as an engine loads. Leaving *plugin NULL passes the step on. */
  int (*open)(void* user, const GlassRTPluginNode* node, void** plugin, char* error,
              size_t error_bytes);
  void (*close)(void* plugin);
  /* Once for each context. Without it, `enqueue` gets the plugin itself. */
  int (*attach)(void* plugin, void** instance, char* error, size_t error_bytes);
  void (*detach)(void* instance);
  /* In each run, with the engine's CUDA context current. */
  int (*enqueue)(void* instance, const GlassRTCall* call);
} GlassRTPluginHost;

/* ---- Engines ---- */

/* All zeros, or a NULL pointer, gives the defaults. */
typedef struct {
  /* With 0, the engine goes into this thread's current CUDA context, or else into the primary
     context of GPU 0. With n + 1, it goes onto GPU n. */
  int32_t device_plus_one;
  /* Paths of libraries that have the ABI of glassrt_plugin.h. An engine file never names code to
     load. */
  int32_t plugin_library_count;
  const char* const* plugin_libraries;
  int32_t plugin_host_count;
  const GlassRTPluginHost* plugin_hosts; /* they are copied, and asked before the libraries */
} GlassRTLoadOptions;

/* It and what it points to last as long as the engine. */
typedef struct {
  const char* name;
  int32_t is_input;
  int32_t dtype;
  int32_t item_bytes;
  GlassRTShape shape; /* in the model's order of axes, with -1 where a size varies */
  /* An input's profile. With none, a size that varies is 0, its tuned size and -1 in them. */
  GlassRTShape min, opt, max;
  int32_t order[GLASSRT_MAX_RANK]; /* the axes, from the outermost in memory to the innermost */
  int32_t holds_sizes;             /* an input whose elements the host needs: see set_values */
  int32_t data_decides_shape;      /* an output whose shape is known only after a run */
} GlassRTTensorInfo;

GLASSRT_EXPORT GlassRTStatus glassrt_engine_load(const char* path,
                                                 const GlassRTLoadOptions* options,
                                                 GlassRTEngine** engine);
/* The data is not needed afterwards. */
GLASSRT_EXPORT GlassRTStatus glassrt_engine_from_memory(const void* data, size_t bytes,
                                                        const GlassRTLoadOptions* options,
                                                        GlassRTEngine** engine);
/* Its contexts stay usable, and the last of them frees the weights. NULL is allowed. */
GLASSRT_EXPORT void glassrt_engine_destroy(GlassRTEngine* engine);

/* The inputs come first, and then the outputs. State is neither. */
GLASSRT_EXPORT int32_t glassrt_engine_tensor_count(const GlassRTEngine* engine);
/* NULL if there is no such tensor. */
GLASSRT_EXPORT const GlassRTTensorInfo* glassrt_engine_tensor(const GlassRTEngine* engine,
                                                              int32_t tensor);
/* -1 if there is no such tensor. */
GLASSRT_EXPORT int32_t glassrt_engine_find_tensor(const GlassRTEngine* engine, const char* name);
/* The file's manifest as JSON, with the build's "options" and the "metadata". */
GLASSRT_EXPORT const char* glassrt_engine_manifest(const GlassRTEngine* engine);
/* NULL, or a line for the log that says how it runs differently here than from Python. */
GLASSRT_EXPORT const char* glassrt_engine_notice(const GlassRTEngine* engine);
/* What a context needs on the GPU at the top of the profile, besides inputs and outputs. */
GLASSRT_EXPORT int64_t glassrt_engine_context_bytes(const GlassRTEngine* engine);
/* Whether a run can end in GLASSRT_ERROR_ROOM, so that its caller has to wait for it. */
GLASSRT_EXPORT int32_t glassrt_engine_can_run_out_of_room(const GlassRTEngine* engine);

/* ---- Contexts ---- */

enum {
  GLASSRT_NO_GRAPHS = 1, /* launch each kernel by itself */
  /* Kernels report faults into pinned memory too, so that the next enqueue fails with a fault of
     an earlier run that nobody waited for. That enqueue queues nothing. */
  GLASSRT_REPORT_EARLIER_FAULTS = 2
};

GLASSRT_EXPORT GlassRTStatus glassrt_context_create(GlassRTEngine* engine, uint32_t flags,
                                                    GlassRTContext** context);
/* Waits for its last run. NULL is allowed. */
GLASSRT_EXPORT void glassrt_context_destroy(GlassRTContext* context);

/* An input whose shape cannot vary needs none. It is checked against the profile at once, and
   against the other inputs when they are needed together. */
GLASSRT_EXPORT GlassRTStatus glassrt_context_set_shape(GlassRTContext* context, int32_t tensor,
                                                       const GlassRTShape* shape);
/* GPU memory, dense in the tensor's `order`. One that is not aligned to 16 bytes, or an output that
   overlaps an input, costs a copy. An empty tensor needs no address. */
GLASSRT_EXPORT GlassRTStatus glassrt_context_set_address(GlassRTContext* context, int32_t tensor,
                                                         void* address);
/* For an input that `holds_sizes`: its elements in host memory, which are copied. The input then
   needs no address. Without them, or after NULL, each enqueue waits for its stream and reads them
   from the input's address. Set the input's shape first. */
GLASSRT_EXPORT GlassRTStatus glassrt_context_set_values(GlassRTContext* context, int32_t tensor,
                                                        const void* values);
/* For an input, what was set, or else the engine's shape. For an output, the shape that the inputs
   give, with -1 where the data decides. That needs every input's shape. */
GLASSRT_EXPORT GlassRTStatus glassrt_context_shape(GlassRTContext* context, int32_t tensor,
                                                   GlassRTShape* shape);
/* The bytes that its address must have room for, at these shapes. Where the data decides a size,
   that is an upper bound, and the result is written densely from the start. */
GLASSRT_EXPORT GlassRTStatus glassrt_context_bytes(GlassRTContext* context, int32_t tensor,
                                                   int64_t* bytes);

/* Queues a run on a cudaStream_t, and returns at once. If the stream is capturing, the run's
   kernels become part of the caller's graph. */
GLASSRT_EXPORT GlassRTStatus glassrt_context_enqueue(GlassRTContext* context, void* stream);
/* Waits for the last run, and gives its fault if it had one. GLASSRT_ERROR_ROOM says that a size
   that the data decides outgrew its room, and that the context has made more: ask for the outputs'
   bytes, set their addresses, and enqueue again. */
GLASSRT_EXPORT GlassRTStatus glassrt_context_wait(GlassRTContext* context);
/* An output's true shape in the last run. It waits as glassrt_context_wait does. */
GLASSRT_EXPORT GlassRTStatus glassrt_context_result_shape(GlassRTContext* context, int32_t tensor,
                                                          GlassRTShape* shape);

/* Runs on host memory and waits, with more room and again if the data needs it. `inputs` has a
   pointer for each input. The addresses and values that were set are neither used nor changed. */
GLASSRT_EXPORT GlassRTStatus glassrt_context_run(GlassRTContext* context,
                                                 const void* const* inputs);
/* Copies an output of glassrt_context_run. `bytes` is at least what its result shape takes. */
GLASSRT_EXPORT GlassRTStatus glassrt_context_read(GlassRTContext* context, int32_t tensor,
                                                  void* target, int64_t bytes);

/* Restarts the model's random numbers. The same seed gives the same series as in Python. */
GLASSRT_EXPORT GlassRTStatus glassrt_context_seed(GlassRTContext* context, uint64_t seed);

/* ---- State: the tensors that a context keeps from one run to the next ---- */

typedef struct {
  const char* name;   /* of the model's input */
  int32_t dtype;      /* as it is stored */
  GlassRTShape shape; /* at its present length */
  GlassRTShape room;  /* the dense array at `address`, of which `shape` is a corner */
  void* address;      /* on the GPU, or NULL before the first run */
} GlassRTStateInfo;

GLASSRT_EXPORT int32_t glassrt_engine_state_count(const GlassRTEngine* engine);
/* It waits for the last run. */
GLASSRT_EXPORT GlassRTStatus glassrt_context_state(GlassRTContext* context, int32_t position,
                                                   GlassRTStateInfo* info);
GLASSRT_EXPORT GlassRTStatus glassrt_context_reset_state(GlassRTContext* context);

#ifdef __cplusplus
}
#endif
#endif
