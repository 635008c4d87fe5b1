#include "cuda/gpu.h"

#include <map>
#include <mutex>

#include "support/numbers.h"

namespace glassrt {
namespace {

constexpr int kCapabilityMajor = 75, kCapabilityMinor = 76;
constexpr int kBufferId = 7;
constexpr int kRelaxedCapture = 2;
constexpr unsigned kNonBlocking = 1;

Handle alive_context(const Gpu& gpu) {
  if (!gpu.is_current() && !gpu.is_alive()) {
    fail(GLASSRT_ERROR_DEVICE, "the CUDA context that held this engine has been destroyed or ",
         "reset; load the engine again");
  }
  return gpu.context;
}

}  // namespace

Gpu::Gpu(int wanted) {
  start_driver();
  const char* doing = "starting CUDA";
  if (cu.CtxGetDevice(&number) == 0 && (wanted < 0 || wanted == number)) {
    check(cu.CtxGetCurrent(&context), doing);
  } else {
    int count = 0;
    number = std::max(wanted, 0);
    check(cu.DeviceGetCount(&count), doing);
    if (number >= count) {
      fail(GLASSRT_ERROR_DEVICE, "there is no GPU ", number, "; this machine shows ", count);
    }
    check(cu.DevicePrimaryCtxRetain(&context, number), doing);
  }
  int major = 0, minor = 0;
  size_t total = 0;
  check(cu.DeviceGetAttribute(&major, kCapabilityMajor, number), doing);
  check(cu.DeviceGetAttribute(&minor, kCapabilityMinor, number), doing);
  check(cu.DeviceTotalMem(&total, number), doing);
  check(cu.DriverGetVersion(&driver), doing);
  check(cu.CtxGetId(context, &id_), doing);
  architecture = 10 * major + minor;
  memory_bytes = narrow(total);
  find_witness();
}

void Gpu::find_witness() {
  static std::mutex lock;
  static std::map<uint64_t, Witness> known;  // by id, because handles are used again
  const std::lock_guard held(lock);
  witness_ = known[id_];
  if (witness_.address != 0 && is_alive()) return;
  const Current current(context);
  check(cu.MemAlloc(&witness_.address, 1), "starting CUDA");
  check(cu.PointerGetAttribute(&witness_.id, kBufferId, witness_.address), "starting CUDA");
  known[id_] = witness_;
}

bool Gpu::is_current() const {
  uint64_t found = 0;
  return cu.CtxGetId(nullptr, &found) == 0 && found == id_;
}

bool Gpu::is_alive() const {
  uint64_t found = 0;
  const int status = cu.PointerGetAttribute(&found, kBufferId, witness_.address);
  return status != 0 ? is_kernel_fault(status) : found == witness_.id;
}

// cuCtxSynchronize would fail during any thread's capture, and make that capture fail. Freeing
// memory waits for the same work, and leaves captures alone.
void Gpu::wait_for_all_streams() const {
  const Current current(*this);
  Address byte = 0;
  check(cu.MemAlloc(&byte, 1), "waiting for the GPU");
  check(cu.MemFree(byte), "waiting for the GPU");
}

Current::Current(const Gpu& gpu) : Current(alive_context(gpu)) {}

Current::Current(Handle alive) : capture_mode_(kRelaxedCapture) {
  const int status = cu.CtxPushCurrent(alive);
  if (!is_kernel_fault(status)) check(status, "switching contexts");  // the next call repeats those
  cu.ThreadExchangeStreamCaptureMode(&capture_mode_);
}

Current::~Current() {
  Handle popped = nullptr;
  cu.ThreadExchangeStreamCaptureMode(&capture_mode_);
  cu.CtxPopCurrent(&popped);
}

Held& Held::operator=(Held&& other) noexcept {
  std::swap(gpu_, other.gpu_);
  release_.swap(other.release_);
  return *this;
}

Held::~Held() {
  if (gpu_ == nullptr || !gpu_->is_alive()) return;
  try {
    const Current current(gpu_->context);
    release_();
  } catch (const std::exception&) {  // the process is ending, and the driver has gone first
  }
}

Stream::Stream(const Gpu& gpu) {
  check(cu.StreamCreate(&handle, kNonBlocking), "making a stream");
  held_ = Held(gpu, [own = handle] { cu.StreamDestroy(own); });
}

void Stream::upload(Address target, const void* source, int64_t bytes) const {
  if (bytes == 0) return;
  check(cu.MemcpyAsync(target, reinterpret_cast<Address>(source), bytes, handle),
        "copying to the GPU");
  synchronize(handle);
}

void Stream::zero(Address target, int64_t bytes) const {
  if (bytes == 0) return;
  check(cu.MemsetD8Async(target, 0, bytes, handle), "clearing memory");
  synchronize(handle);
}

void download(void* target, Address source, int64_t bytes, Handle stream) {
  if (bytes == 0) return;
  check(cu.MemcpyAsync(reinterpret_cast<Address>(target), source, bytes, stream),
        "copying from the GPU");
  synchronize(stream);
}

void synchronize(Handle stream) { check(cu.StreamSynchronize(stream), "running the engine"); }

bool is_capturing(Handle stream) {
  int status = 0;
  check(cu.StreamIsCapturing(stream, &status), "asking about the stream");
  return status != 0;
}

}  // namespace glassrt
