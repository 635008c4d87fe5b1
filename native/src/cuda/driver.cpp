#include "cuda/driver.h"

#include <dlfcn.h>

#include <cctype>
#include <cstdlib>
#include <mutex>

namespace glassrt {

Driver cu;

namespace {

constexpr int kOutOfMemory = 2, kNoDevice = 100;

void open_driver(const char* path) {
  void* library = dlopen(path, RTLD_NOW);
  if (library == nullptr) fail(GLASSRT_ERROR_DEVICE, "no NVIDIA driver was found");
  Driver found = {};
  bool is_complete = true;
#define GLASSRT_FIND(name, suffix, ...)                                                 \
  found.name = reinterpret_cast<decltype(cu.name)>(dlsym(library, "cu" #name #suffix)); \
  is_complete = is_complete && found.name != nullptr;
  GLASSRT_DRIVER_FUNCTIONS(GLASSRT_FIND)
  if (!is_complete) {
    fail(GLASSRT_ERROR_DEVICE, "the NVIDIA driver is too old; install driver 525 or newer");
  }
  GLASSRT_LATER_DRIVER_FUNCTIONS(GLASSRT_FIND)
#undef GLASSRT_FIND
  cu = found;
}

}  // namespace

void start_driver() {
  static std::mutex lock;
  static std::string opened;
  const std::lock_guard held(lock);
  // Tests name a mock driver here.
  const char* other = secure_getenv("GLASSRT_CUDA_DRIVER");
  const char* name = other != nullptr && *other != '\0' ? other : "libcuda.so.1";
  if (opened != name) open_driver(name);
  opened = name;
  const int status = cu.Init(0);
  if (status == kNoDevice) fail(GLASSRT_ERROR_DEVICE, "no NVIDIA GPU was found");
  check(status, "starting the NVIDIA driver");
}

// An illegal address, a timeout, an assertion, and the other ways in which a kernel dies.
bool is_kernel_fault(int status) {
  return status == 700 || status == 702 || status == 710 || (714 <= status && status <= 719) ||
         status == 721;
}

void fail_on(int status, const std::string& doing) {
  const char* known = nullptr;
  std::string name = cu.GetErrorName(status, &known) == 0 && known != nullptr ? known : "unknown";
  if (name.starts_with("CUDA_ERROR_")) name.erase(0, sizeof "CUDA_ERROR");
  for (char& letter : name) letter = letter == '_' ? ' ' : static_cast<char>(std::tolower(letter));
  const std::string message = text("CUDA error ", status, " (", name, ") while ", doing);
  if (status != kOutOfMemory) fail(GLASSRT_ERROR_DEVICE, message);
  size_t spare = 0, total = 0;
  const bool is_known = cu.MemGetInfo(&spare, &total) == 0;
  fail(GLASSRT_ERROR_OUT_OF_MEMORY, message,
       is_known ? text("; the GPU has ", spare, " of its ", total, " bytes free") : "");
}

}  // namespace glassrt
