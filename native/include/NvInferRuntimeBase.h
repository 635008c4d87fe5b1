// The types that all of TensorRT's interface shares. See docs/cpp.md.
//
// One library serves both releases. What holds a Dims is in an inline namespace of its release,
// and the library's own virtual methods take Dims64. Methods that clients override have no
// `noexcept`, so that overrides compile both with and without it.
#ifndef GLASSRT_NV_INFER_RUNTIME_BASE_H
#define GLASSRT_NV_INFER_RUNTIME_BASE_H

#include <cstddef>
#include <cstdint>

#include "NvInferVersion.h"

#if !defined(GLASSRT_NO_CUDA_HEADERS) && __has_include(<cuda_runtime_api.h>)
#include <cuda_runtime_api.h>
#else
using cudaStream_t = struct CUstream_st*;
using cudaEvent_t = struct CUevent_st*;
#endif

#define TENSORRTAPI __attribute__((visibility("default")))
#define TRTNOEXCEPT
#define TRT_DEPRECATED
#define TRT_DEPRECATED_API TENSORRTAPI
#define TRT_DEPRECATED_BECAUSE(why)
#define TRT_DEPRECATED_ENUM
#define TRT_NODISCARD
// For a function whose body depends on the release, and whose symbol would not.
#define GLASSRT_PER_RELEASE inline __attribute__((always_inline))

struct cublasContext;
struct cudnnContext;

namespace nvinfer1 {

using char_t = char;
using AsciiChar = char;
using AllocatorFlags = uint32_t;
using TensorFormats = uint32_t;

// clang-format off
enum class DataType : int32_t {
  kFLOAT, kHALF, kINT8, kINT32, kBOOL, kUINT8, kFP8, kBF16, kINT64, kINT4, kFP4, kE8M0
};
enum class TensorFormat : int32_t {
  kLINEAR, kCHW2, kHWC8, kCHW4, kCHW16, kCHW32, kDHWC8, kCDHW32, kHWC, kDLA_LINEAR, kDLA_HWC4,
  kHWC16, kDHWC
};
enum class TensorIOMode : int32_t { kNONE, kINPUT, kOUTPUT };
enum class TensorLocation : int32_t { kDEVICE, kHOST };
enum class AllocatorFlag : int32_t { kRESIZABLE };
enum class APILanguage : int32_t { kCPP, kPYTHON };
enum class ErrorCode : int32_t {
  kSUCCESS, kUNSPECIFIED_ERROR, kINTERNAL_ERROR, kINVALID_ARGUMENT, kINVALID_CONFIG,
  kFAILED_ALLOCATION, kFAILED_INITIALIZATION, kFAILED_EXECUTION, kFAILED_COMPUTATION,
  kINVALID_STATE, kUNSUPPORTED_STATE
};
// clang-format on

class Dims64 {
 public:
  static constexpr int32_t MAX_DIMS = 8;
  int32_t nbDims;
  int64_t d[MAX_DIMS];
};

#if NV_TENSORRT_MAJOR < 10
class Dims32 {
 public:
  static constexpr int32_t MAX_DIMS = 8;
  int32_t nbDims;
  int32_t d[MAX_DIMS];
};
using Dims = Dims32;
#else
using Dims = Dims64;
#endif

namespace glassrt_detail {

#if NV_TENSORRT_MAJOR < 10
using Size = int32_t;
#else
using Size = int64_t;
#endif

template <typename To, typename From>
To converted(From const& from) noexcept {
  To to{};
  to.nbDims = from.nbDims;
  for (int32_t axis = 0; axis < from.nbDims && axis < To::MAX_DIMS; ++axis) {
    to.d[axis] = static_cast<decltype(+to.d[0])>(from.d[axis]);
  }
  return to;
}

// What the client owns. Release 8 ends it with `destroy`, and release 10 with `delete`.
class Owned {
 public:
  Owned() = default;
  Owned(Owned const&) = delete;
  Owned& operator=(Owned const&) = delete;
  virtual ~Owned() = default;
  void destroy() noexcept { delete this; }
};

}  // namespace glassrt_detail

class Weights {
 public:
  DataType type;
  void const* values;
  int64_t count;
};

class ILogger {
 public:
  enum class Severity : int32_t { kINTERNAL_ERROR, kERROR, kWARNING, kINFO, kVERBOSE };
  virtual void log(Severity severity, char const* message) = 0;
  virtual ~ILogger() = default;
};

class ILoggerFinder {
 public:
  virtual ILogger* findLogger() = 0;
  virtual ~ILoggerFinder() = default;
};

class InterfaceInfo {
 public:
  char const* kind;
  int32_t major;
  int32_t minor;
};

class IVersionedInterface {
 public:
  virtual APILanguage getAPILanguage() const { return APILanguage::kCPP; }
  virtual InterfaceInfo getInterfaceInfo() const = 0;
  virtual ~IVersionedInterface() = default;
};

// Plugins are given one. GlassRT's own memory never comes from a client's.
class IGpuAllocator {
 public:
  virtual void* allocate(uint64_t size, uint64_t alignment, AllocatorFlags flags) = 0;
  virtual void* reallocate(void* /*memory*/, uint64_t /*alignment*/, uint64_t /*size*/) {
    return nullptr;
  }
  virtual void free(void* /*memory*/) {}
  virtual bool deallocate(void* memory) {
    this->free(memory);
    return true;
  }
  virtual void* allocateAsync(uint64_t size, uint64_t alignment, AllocatorFlags flags,
                              cudaStream_t /*stream*/) {
    return allocate(size, alignment, flags);
  }
  virtual bool deallocateAsync(void* memory, cudaStream_t /*stream*/) { return deallocate(memory); }
  virtual ~IGpuAllocator() = default;
};

// Clients may define one, but errors go to the logger.
class IErrorRecorder {
 public:
  using ErrorDesc = char const*;
  using RefCount = int32_t;
  static constexpr size_t kMAX_DESC_LENGTH = 127;
  virtual int32_t getNbErrors() const = 0;
  virtual ErrorCode getErrorCode(int32_t index) const = 0;
  virtual ErrorDesc getErrorDesc(int32_t index) const = 0;
  virtual bool hasOverflowed() const = 0;
  virtual void clear() = 0;
  virtual bool reportError(ErrorCode code, ErrorDesc description) = 0;
  virtual RefCount incRefCount() = 0;
  virtual RefCount decRefCount() = 0;
  virtual ~IErrorRecorder() = default;
};

}  // namespace nvinfer1

static GLASSRT_PER_RELEASE int32_t getInferLibVersion() noexcept { return NV_TENSORRT_VERSION; }
static GLASSRT_PER_RELEASE int32_t getInferLibMajorVersion() noexcept { return NV_TENSORRT_MAJOR; }
static GLASSRT_PER_RELEASE int32_t getInferLibMinorVersion() noexcept { return NV_TENSORRT_MINOR; }
static GLASSRT_PER_RELEASE int32_t getInferLibPatchVersion() noexcept { return NV_TENSORRT_PATCH; }
static GLASSRT_PER_RELEASE int32_t getInferLibBuildVersion() noexcept { return NV_TENSORRT_BUILD; }

#endif
