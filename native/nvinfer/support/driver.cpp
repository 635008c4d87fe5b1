#include "nvinfer/support/driver.h"

#include <dlfcn.h>

#include <cstdlib>

#include "nvinfer/support/failures.h"

namespace glassrt::nvinfer::driver {
namespace {

constexpr int kNoDriver = 34;  // CUDA_ERROR_STUB_LIBRARY
constexpr int kMemoryTypeAttribute = 2;
constexpr unsigned kHostMemory = 1;

// Addresses on the GPU are passed as pointers, which have the same size.
template <typename... Arguments>
int status(char const* name, Arguments... arguments) {
  static void* const library = [] {
    char const* chosen = std::getenv("GLASSRT_CUDA_DRIVER");  // NOLINT(concurrency-mt-unsafe)
    return dlopen(chosen != nullptr && *chosen != 0 ? chosen : "libcuda.so.1", RTLD_NOW);
  }();
  void* function = library != nullptr ? dlsym(library, name) : nullptr;
  if (function == nullptr) return kNoDriver;
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

template <typename... Arguments>
void call(char const* name, Arguments... arguments) {
  if (int const error = status(name, arguments...)) {
    fail(std::string(name) + " failed with CUDA's error " + std::to_string(error));
  }
}

}  // namespace

bool hasGpu() { return status("cuInit", 0U) == 0; }

std::optional<int> currentGpu() {
  int number = 0;
  return status("cuCtxGetDevice", &number) == 0 ? std::optional(number) : std::nullopt;
}

bool isGpuMemory(void const* address) {
  unsigned type = 0;
  return status("cuPointerGetAttribute", &type, kMemoryTypeAttribute, address) == 0 &&
         type != kHostMemory;
}

bool isCapturing(cudaStream_t stream) {
  int state = 0;
  return status("cuStreamIsCapturing", stream, &state) == 0 && state != 0;
}

Home::Home() { status("cuCtxGetCurrent", &context_); }

void Home::enter() noexcept {
  isEntered_ = context_ != nullptr && status("cuCtxPushCurrent_v2", context_) == 0;
}

Home::~Home() {
  if (isEntered_) status("cuCtxPopCurrent_v2", &context_);
}

void* allocate(size_t bytes) {
  void* address = nullptr;
  call("cuMemAlloc_v2", &address, bytes);
  return address;
}

bool release(void* address) noexcept {
  return address == nullptr || status("cuMemFree_v2", address) == 0;
}

void clear(void* address, size_t bytes, cudaStream_t stream) {
  if (bytes != 0) call("cuMemsetD8Async", address, uint8_t{0}, bytes, stream);
}

void copy(void* target, void const* source, size_t bytes, cudaStream_t stream) {
  if (bytes != 0) call("cuMemcpyAsync", target, source, bytes, stream);
}

void record(cudaEvent_t event, cudaStream_t stream) { call("cuEventRecord", event, stream); }

void wait(cudaStream_t stream) { call("cuStreamSynchronize", stream); }

std::string read(void const* address, size_t bytes) {
  if (bytes == 0) return {};
  if (address == nullptr) fail("a null address was given");
  if (!isGpuMemory(address)) return {static_cast<char const*>(address), bytes};
  std::string data(bytes, 0);
  call("cuMemcpyDtoH_v2", data.data(), address, bytes);
  return data;
}

}  // namespace glassrt::nvinfer::driver
