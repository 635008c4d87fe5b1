// Compiles only if libglassrt's own declarations of the driver agree with NVIDIA's.
#include <cuda.h>

#include <cstddef>

#include "cuda/driver.h"

using namespace glassrt;

template <class... Ours, class... Theirs>
constexpr bool agree(int (*)(Ours...), CUresult (*)(Theirs...)) {
  return ((sizeof(Ours) == sizeof(Theirs)) && ...);
}

#define WRITTEN(x) #x
#define EXPANDED(x) WRITTEN(x)
// cuda.h gives a function's newest version by a macro, so a name that is none is the symbol itself.
#define AGREES(name, suffix, ...)                                                    \
  static_assert(std::string_view(EXPANDED(cu##name##suffix)) == "cu" #name #suffix); \
  static_assert(agree(decltype(Driver::name){}, decltype(&cu##name##suffix){}));
GLASSRT_DRIVER_FUNCTIONS(AGREES)
GLASSRT_LATER_DRIVER_FUNCTIONS(AGREES)

#define SAME(Ours, ours, Theirs, theirs)         \
  static_assert(sizeof(Ours) == sizeof(Theirs)); \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs))
SAME(KernelNode, shared_bytes, CUDA_KERNEL_NODE_PARAMS, sharedMemBytes);
SAME(KernelNode, arguments, CUDA_KERNEL_NODE_PARAMS, kernelParams);
SAME(LaunchAttribute, value, CUlaunchAttribute, value);
SAME(LaunchConfig, stream, CUlaunchConfig, hStream);
SAME(LaunchConfig, attribute_count, CUlaunchConfig, numAttrs);
SAME(CopyNode, source.address, CUDA_MEMCPY3D, srcDevice);
SAME(CopyNode, target.memory_type, CUDA_MEMCPY3D, dstMemoryType);
SAME(CopyNode, width, CUDA_MEMCPY3D, WidthInBytes);
SAME(FillNode, width, CUDA_MEMSET_NODE_PARAMS, width);
SAME(ConditionalNode, is_loop, CUgraphNodeParams, conditional.type);
SAME(ConditionalNode, context, CUgraphNodeParams, conditional.ctx);
SAME(ProgrammaticEdge, type, CUgraphEdgeData, type);
SAME(DeviceMemoryKind, device, CUmemAllocationProp, location.id);
SAME(DeviceAccess, read_and_write, CUmemAccessDesc, flags);
SAME(EncodedTensorMap, opaque, CUtensorMap, opaque);
static_assert(DeviceMemoryKind().pinned == CU_MEM_ALLOCATION_TYPE_PINNED);
static_assert(DeviceMemoryKind().on_device == CU_MEM_LOCATION_TYPE_DEVICE);
static_assert(DeviceAccess().read_and_write == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
