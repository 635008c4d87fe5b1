#include "runtime/engine.h"

#include <algorithm>
#include <future>

#include "support/advice.h"
#include "support/threads.h"

namespace glassrt {
namespace {

// Small weights are packed side by side, this many elements at a time. A large one is packed
// alone, with its own loops in threads. That bounds the host's memory.
constexpr int64_t kBatchElements = 32 << 20, kLargeWeight = 4 << 20;
constexpr int kCuda13 = 13000;
constexpr char kCuda13Elf = 8;  // the ABI version of its cubins. CUDA 12 has that from sm_100 on

std::vector<Array> pack_batch(std::span<const RecipePointer> rest) {
  size_t count = 0;
  for (int64_t elements = 0; count < rest.size() && elements < kBatchElements; count++) {
    if (rest[count]->largest > kLargeWeight) break;
    elements += rest[count]->largest;
  }
  std::vector<Array> packed(std::min(std::max<size_t>(count, 1), rest.size()));
  in_threads(std::ssize(packed), 1,
             [&](int64_t i, int64_t /*end*/) { packed[i] = replay(*rest[i]); });
  return packed;
}

GlassRTTensorInfo info_of(const Plan& plan, size_t tensor, const Sizes& typical) {
  const TensorSpec& spec = plan.signature.tensors[tensor];
  GlassRTTensorInfo info = {};
  info.name = spec.name.c_str();
  info.is_input = tensor < plan.signature.input_count;
  info.dtype = spec.dtype->code;
  info.item_bytes = spec.dtype->bytes();
  info.holds_sizes = spec.holds_sizes;
  info.data_decides_shape = spec.on_device && !info.is_input;
  Shape shape, least, tuned;
  for (size_t axis = 0; axis < spec.shape.size(); axis++) {
    const Dim& dim = spec.shape[axis];
    shape.push_back(dim.is_fixed() ? typical(dim) : -1);
    least.push_back(std::max<int64_t>(shape.back(), 0));
    tuned.push_back(static_cast<int64_t>(typical.find(dim).value_or(-1)));
    info.order[axis] = static_cast<int32_t>(spec.order[axis]);
  }
  info.shape = as_c_shape(shape);
  info.min = as_c_shape(spec.has_profile ? spec.low : least);
  info.opt = as_c_shape(tuned);
  info.max = as_c_shape(spec.has_profile ? spec.high : shape);
  return info;
}

}  // namespace

GlassRTShape as_c_shape(const Shape& shape) {
  GlassRTShape result = {static_cast<int32_t>(shape.size()), {}};
  std::copy(shape.begin(), shape.end(), result.dims);
  return result;
}

Engine::Engine(const Bytes& whole, const std::string& label, const GlassRTLoadOptions& options)
    : file_(read_engine(whole, label)), gpu(options.device_plus_one - 1) {
  require_this_gpu(label);
  if (plan.library_steps > 0) {
    notice = text("GlassRT's own kernels run ", plan.library_steps, " of the steps in a library's ",
                  "place, because only Python calls cuBLASLt and cuDNN");
  }
  const Sizes typical = Sizes::typical(plan.atoms).at_most();
  for (size_t i = 0; i < plan.signature.tensors.size(); i++) {
    tensors.push_back(info_of(plan, i, typical));
  }
  const Current current(gpu);
  for (const HostCode& code : plan.host_code) plugins.emplace_back(code, options);
  allocate_weights();
  load_weights_and_kernels();
  file_.weights.clear();
  expect(!whole.has_changed(), label, " changed while it was being read");
}

int64_t Engine::context_bytes(const Sizes& sizes) const {
  int64_t bytes = plan.arena_layout(sizes).bytes;
  for (const StateTensor& tensor : plan.signature.state) {
    bytes = plus(bytes, times(product(sizes.shape(tensor.shape)), tensor.dtype->bytes()));
  }
  return bytes;
}

void Engine::require_this_gpu(const std::string& label) const {
  if (plan.architecture != gpu.architecture) {
    fail(GLASSRT_ERROR_NEEDS_PYTHON, label, " was built for sm_", plan.architecture,
         ", but the GPU is sm_", gpu.architecture, ". ", advice::kRebuild);
  }
  for (const Kernel& kernel : plan.kernels) {
    const bool is_from_13 = kernel.cubin.size() > 8 && kernel.cubin[8] >= kCuda13Elf;
    if (is_from_13 && gpu.driver < kCuda13 && gpu.architecture < 100) {
      fail(GLASSRT_ERROR_NEEDS_PYTHON, label, " has kernels for CUDA 13, which this driver cannot ",
           "load. ", advice::kRebuild);
    }
  }
}

void Engine::allocate_weights() {
  for (const RecipePointer& recipe : file_.weights) {
    weights.push_back(weight_bytes);
    weight_bytes = plus(weight_bytes, aligned(recipe->bytes()));
  }
  weight_memory_ = Allocation(gpu, weight_bytes);
  for (Address& address : weights) address += weight_memory_.address;
}

void Engine::load_kernels() {
  for (const Kernel& kernel : plan.kernels) {
    kernels.emplace_back(gpu, kernel.cubin.c_str(), kernel.entry);
    kernels.back().allow_shared_memory(kernel.shared_bytes);
    if (kernel.prefers_shared_memory) kernels.back().prefer_shared_memory();
  }
  // Now, since loading is not allowed during a capture.
  if (plan.has_blocks() && gpu.has_conditional_nodes()) set_condition = load_set_condition(gpu);
  for (size_t i = 0; i < plan.signature.input_count && !strided_copy; i++) {
    if (plan.signature.tensors[i].on_device) strided_copy = load_strided_copy(gpu);
  }
}

// Only this thread calls the driver. Meanwhile others pack the weights that come next.
void Engine::load_weights_and_kernels() {
  const std::span<const RecipePointer> recipes = file_.weights;
  const auto pack_from = [&](size_t first) {
    return std::async(std::launch::async | std::launch::deferred, pack_batch,
                      recipes.subspan(first));
  };
  auto packing = pack_from(0);
  load_kernels();
  const Stream stream(gpu);
  for (size_t next = 0; next < recipes.size();) {
    const std::vector<Array> batch = packing.get();
    packing = pack_from(next + batch.size());
    for (const Array& array : batch) stream.upload(weights[next++], array.data, array.bytes());
  }
}

}  // namespace glassrt
