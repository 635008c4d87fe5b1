// As much of CUDA's runtime as the tests' programs use, over the mock driver's shim.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdlib>

typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
typedef int cudaError_t;
enum { cudaSuccess };
enum cudaMemcpyKind { cudaMemcpyHostToDevice = 1, cudaMemcpyDeviceToHost };

template <typename... Arguments>
cudaError_t mockCall(char const* name, Arguments... arguments) {
  char const* path = getenv("GLASSRT_CUDA_DRIVER");
  void* shim = path ? dlopen(path, RTLD_NOW) : nullptr;
  return shim ? reinterpret_cast<int (*)(Arguments...)>(dlsym(shim, name))(arguments...) : 100;
}

// As the real one does, it makes the primary context current if no other is.
template <typename... Arguments>
cudaError_t inContext(char const* name, Arguments... arguments) {
  void* context = nullptr;
  mockCall("cuInit", 0);
  mockCall("cuCtxGetCurrent", &context);
  if (!context && !mockCall("cuDevicePrimaryCtxRetain", &context, 0)) {
    mockCall("cuCtxPushCurrent_v2", context);
  }
  return mockCall(name, arguments...);
}

inline cudaError_t cudaMalloc(void** address, size_t bytes) {
  return inContext("cuMemAlloc_v2", address, bytes ? bytes : 1);
}
inline cudaError_t cudaFree(void* address) {
  return address ? inContext("cuMemFree_v2", address) : 0;
}
inline cudaError_t cudaMemcpy(void* to, void const* from, size_t bytes, cudaMemcpyKind) {
  return inContext("cuMemcpy", to, from, bytes);
}
inline cudaError_t cudaMemcpyAsync(void* to, void const* from, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t stream) {
  return inContext("cuMemcpyAsync", to, from, bytes, stream);
}
inline cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return inContext("cuStreamCreate", stream, 1);
}
inline cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return inContext("cuStreamDestroy_v2", stream);
}
inline cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return inContext("cuStreamSynchronize", stream);
}
inline cudaError_t cudaLaunchHostFunc(cudaStream_t stream, void (*function)(void*), void* data) {
  return inContext("cuLaunchHostFunc", stream, function, data);
}

typedef struct CUgraph_st* cudaGraph_t;
typedef struct CUgraphExec_st* cudaGraphExec_t;
enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal };

inline cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  cudaGraph_t graph = nullptr;
  inContext("cuGraphCreate", &graph, 0);
  return inContext("cuStreamBeginCaptureToGraph", stream, graph, nullptr, nullptr, 0L, mode);
}
inline cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return inContext("cuStreamEndCapture", stream, graph);
}
inline cudaError_t cudaGraphInstantiate(cudaGraphExec_t* made, cudaGraph_t graph, long flags) {
  return inContext("cuGraphInstantiateWithFlags", made, graph, flags);
}
inline cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  return inContext("cuGraphLaunch", graph, stream);
}
