// The part of CUDA's driver API that a run needs. It is declared here, so that a build needs no
// toolkit, and opened at run time. A test holds these layouts against cuda.h.
#pragma once

#include <array>

#include "support/error.h"

namespace glassrt {

using Address = uint64_t;
using Handle = void*;  // of a context, module, function, stream, event, graph or node
using Triple = std::array<unsigned, 3>;

struct KernelNode {
  Handle function;
  Triple grid, block;
  unsigned shared_bytes;
  void* const* arguments;
  void* unused[3] = {};
};

// The only attribute that a launch is given here: programmatic stream serialization.
struct LaunchAttribute {
  int id = 6;
  alignas(8) int value[16] = {1};
};

struct LaunchConfig {
  Triple grid, block;
  unsigned shared_bytes;
  Handle stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct CopyNode {
  struct Side {
    size_t corner[4] = {};
    int memory_type = 4;  // unified
    void* host = nullptr;
    Address address = 0;
    size_t unused[4] = {};
  } source, target;
  size_t width = 0, height = 1, depth = 1;
};

struct FillNode {
  Address address;
  size_t pitch;
  unsigned value, element_bytes;
  size_t width, height;
};

struct ConditionalNode {
  int node_type = 13;
  int reserved[3] = {};
  uint64_t condition = 0;
  int is_loop = 0;
  unsigned body_count = 1;
  Handle* bodies = nullptr;  // the driver's answer
  Handle context = nullptr;
  int64_t unused[26] = {};
};

// What a capture makes of a launch with programmatic stream serialization.
struct ProgrammaticEdge {
  uint8_t from_port = 1, to_port = 0, type = 1, reserved[5] = {};
};

struct DeviceMemoryKind {
  int pinned = 1, handle_types = 0, on_device = 1, device = 0;
  uint64_t unused[2] = {};
};

struct DeviceAccess {
  int on_device = 1, device = 0, read_and_write = 3;
};

struct alignas(128) EncodedTensorMap {
  uint64_t opaque[16];
};

// The name that we call it by, the driver's suffix for the version that we mean, and its
// parameters.
#define GLASSRT_DRIVER_FUNCTIONS(X)                                                              \
  X(Init, , unsigned)                                                                            \
  X(GetErrorName, , int, const char**)                                                           \
  X(DriverGetVersion, , int*)                                                                    \
  X(DeviceGetCount, , int*)                                                                      \
  X(DeviceGetAttribute, , int*, int, int)                                                        \
  X(DeviceTotalMem, _v2, size_t*, int)                                                           \
  X(DevicePrimaryCtxRetain, , Handle*, int)                                                      \
  X(CtxGetCurrent, , Handle*)                                                                    \
  X(CtxGetDevice, , int*)                                                                        \
  X(CtxGetId, , Handle, uint64_t*)                                                               \
  X(CtxPushCurrent, _v2, Handle)                                                                 \
  X(CtxPopCurrent, _v2, Handle*)                                                                 \
  X(ThreadExchangeStreamCaptureMode, , int*)                                                     \
  X(PointerGetAttribute, , uint64_t*, int, Address)                                              \
  X(MemGetInfo, _v2, size_t*, size_t*)                                                           \
  X(MemAlloc, _v2, Address*, size_t)                                                             \
  X(MemFree, _v2, Address)                                                                       \
  X(MemHostAlloc, , void**, size_t, unsigned)                                                    \
  X(MemFreeHost, , void*)                                                                        \
  X(MemGetAllocationGranularity, , size_t*, const DeviceMemoryKind*, int)                        \
  X(MemAddressReserve, , Address*, size_t, size_t, Address, uint64_t)                            \
  X(MemAddressFree, , Address, size_t)                                                           \
  X(MemCreate, , uint64_t*, size_t, const DeviceMemoryKind*, uint64_t)                           \
  X(MemRelease, , uint64_t)                                                                      \
  X(MemMap, , Address, size_t, size_t, uint64_t, uint64_t)                                       \
  X(MemUnmap, , Address, size_t)                                                                 \
  X(MemSetAccess, , Address, size_t, const DeviceAccess*, size_t)                                \
  X(MemcpyAsync, , Address, Address, size_t, Handle)                                             \
  X(MemsetD8Async, , Address, uint8_t, size_t, Handle)                                           \
  X(ModuleLoadData, , Handle*, const void*)                                                      \
  X(ModuleUnload, , Handle)                                                                      \
  X(ModuleGetFunction, , Handle*, Handle, const char*)                                           \
  X(FuncGetAttribute, , int*, int, Handle)                                                       \
  X(FuncSetAttribute, , Handle, int, int)                                                        \
  X(LaunchKernelEx, , const LaunchConfig*, Handle, void* const*, void**)                         \
  X(TensorMapEncodeTiled, , EncodedTensorMap*, int, unsigned, Address, const uint64_t*,          \
    const uint64_t*, const unsigned*, const unsigned*, int, int, int, int)                       \
  X(TensorMapEncodeIm2col, , EncodedTensorMap*, int, unsigned, Address, const uint64_t*,         \
    const uint64_t*, const int*, const int*, unsigned, unsigned, const unsigned*, int, int, int, \
    int)                                                                                         \
  X(StreamCreate, , Handle*, unsigned)                                                           \
  X(StreamDestroy, _v2, Handle)                                                                  \
  X(StreamSynchronize, , Handle)                                                                 \
  X(StreamIsCapturing, , Handle, int*)                                                           \
  X(StreamEndCapture, , Handle, Handle*)                                                         \
  X(EventCreate, , Handle*, unsigned)                                                            \
  X(EventDestroy, _v2, Handle)                                                                   \
  X(EventRecord, , Handle, Handle)                                                               \
  X(EventSynchronize, , Handle)                                                                  \
  X(GraphCreate, , Handle*, unsigned)                                                            \
  X(GraphDestroy, , Handle)                                                                      \
  X(GraphAddKernelNode, _v2, Handle*, Handle, const Handle*, size_t, const KernelNode*)          \
  X(GraphAddMemcpyNode, , Handle*, Handle, const Handle*, size_t, const CopyNode*, Handle)       \
  X(GraphAddMemsetNode, , Handle*, Handle, const Handle*, size_t, const FillNode*, Handle)       \
  X(GraphInstantiateWithFlags, , Handle*, Handle, uint64_t)                                      \
  X(GraphExecDestroy, , Handle)                                                                  \
  X(GraphLaunch, , Handle, Handle)

// These came with CUDA 12.3, and are null with an older driver.
#define GLASSRT_LATER_DRIVER_FUNCTIONS(X)                                                      \
  X(GraphAddDependencies, _v2, Handle, const Handle*, const Handle*, const ProgrammaticEdge*,  \
    size_t)                                                                                    \
  X(GraphAddNode, _v2, Handle*, Handle, const Handle*, const void*, size_t, ConditionalNode*)  \
  X(GraphConditionalHandleCreate, , uint64_t*, Handle, Handle, unsigned, unsigned)             \
  X(StreamBeginCaptureToGraph, , Handle, Handle, const Handle*, const void*, size_t, int)      \
  X(StreamGetCaptureInfo, _v3, Handle, int*, uint64_t*, Handle*, const Handle**, const void**, \
    size_t*)                                                                                   \
  X(StreamUpdateCaptureDependencies, _v2, Handle, Handle*, const void*, size_t, unsigned)

struct Driver {
#define GLASSRT_DECLARE(name, suffix, ...) int (*name)(__VA_ARGS__);
  GLASSRT_DRIVER_FUNCTIONS(GLASSRT_DECLARE)
  GLASSRT_LATER_DRIVER_FUNCTIONS(GLASSRT_DECLARE)
#undef GLASSRT_DECLARE
};

extern Driver cu;

void start_driver();  // which fills in `cu`
bool is_kernel_fault(int status);
[[noreturn]] void fail_on(int status, const std::string& doing);

template <class... Parts>
void check(int status, const Parts&... doing) {
  if (status != 0) fail_on(status, text(doing...));
}

}  // namespace glassrt
