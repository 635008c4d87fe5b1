// Started by benchmarks/native.py, with the time of its start and an engine. Prints JSON.
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "glassrt/glassrt.h"

static double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

template <class... Arguments>
static void cuda(const char* name, Arguments... arguments) {
  const char* other = std::getenv("GLASSRT_CUDA_DRIVER");
  static void* driver = dlopen(other ? other : "libcuda.so.1", RTLD_NOW);
  if (!driver || reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name))(arguments...)) {
    std::fprintf(stderr, "%s failed\n", name);
    std::exit(1);
  }
}

static void check(GlassRTStatus status) {
  if (status == GLASSRT_OK) return;
  std::fprintf(stderr, "%s\n", glassrt_last_error());
  std::exit(1);
}

int main(int, char** arguments) {
  const double started = std::atof(arguments[1]), entered = now();
  void *primary = nullptr, *stream = nullptr;
  cuda("cuInit", 0);
  cuda("cuDevicePrimaryCtxRetain", &primary, 0);
  cuda("cuCtxPushCurrent_v2", primary);
  const double has_cuda = now();

  GlassRTEngine* engine = nullptr;
  GlassRTContext* context = nullptr;
  check(glassrt_engine_load(arguments[2], nullptr, &engine));
  const double has_engine = now();
  check(glassrt_context_create(engine, GLASSRT_REPORT_EARLIER_FAULTS, &context));
  cuda("cuStreamCreate", &stream, 1);
  std::vector<char> host;
  void* address = nullptr;
  for (int i = 0; i < glassrt_engine_tensor_count(engine); i++) {
    const GlassRTTensorInfo* tensor = glassrt_engine_tensor(engine, i);
    int64_t bytes = 0;
    if (tensor->is_input) check(glassrt_context_set_shape(context, i, &tensor->opt));
    check(glassrt_context_bytes(context, i, &bytes));
    host.assign(bytes, 0);
    cuda("cuMemAlloc_v2", &address, bytes + 1);
    if (tensor->is_input) cuda("cuMemcpyAsync", address, host.data(), bytes, stream);
    check(glassrt_context_set_address(context, i, address));
  }
  const double has_context = now();
  check(glassrt_context_enqueue(context, stream));
  cuda("cuMemcpyAsync", host.data(), address, host.size(), stream);
  cuda("cuStreamSynchronize", stream);
  const double has_result = now();

  // In short bursts, so that a full queue never holds the host up.
  std::vector<double> times;
  for (int burst = 0; burst < 60; burst++) {
    for (int i = 0; i < 8; i++) {
      const double before = now();
      check(glassrt_context_enqueue(context, stream));
      times.push_back(1e6 * (now() - before));
    }
    cuda("cuStreamSynchronize", stream);
  }
  std::sort(times.begin(), times.end());
  std::printf(
      "{\"cuda_start_s\": %.3f, \"first_result_without_cuda_start_s\": %.3f, \"load_s\": %.3f, "
      "\"context_s\": %.3f, \"first_run_s\": %.3f, \"enqueue_us\": %.2f}\n",
      has_cuda - entered, has_result - started - (has_cuda - entered), has_engine - has_cuda,
      has_context - has_engine, has_result - has_context, times[times.size() / 2]);
  glassrt_context_destroy(context);
  glassrt_engine_destroy(engine);
}
