// The few calls of the CUDA driver that libglassrt does not make for us. They throw on failure.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "NvInferRuntimeBase.h"

namespace glassrt::nvinfer::driver {

bool hasGpu();
// That of this thread's context.
std::optional<int> currentGpu();
bool isGpuMemory(void const* address);
bool isCapturing(cudaStream_t stream);

// Remembers this thread's context, for a destructor that may run with another or with none.
class Home {
 public:
  Home();
  // Makes it current until this ends.
  void enter() noexcept;
  ~Home();
  Home(Home const&) = delete;
  Home& operator=(Home const&) = delete;

 private:
  void* context_ = nullptr;
  bool isEntered_ = false;
};

void* allocate(size_t bytes);
bool release(void* address) noexcept;
void clear(void* address, size_t bytes, cudaStream_t stream);
void copy(void* target, void const* source, size_t bytes, cudaStream_t stream);
void record(cudaEvent_t event, cudaStream_t stream);
void wait(cudaStream_t stream);
// From the GPU's memory or the host's.
std::string read(void const* address, size_t bytes);

}  // namespace glassrt::nvinfer::driver
