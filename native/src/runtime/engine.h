// A plan's weights and kernels, on a GPU. Contexts share it, and none changes it.
#pragma once

#include "container/engine_file.h"
#include "cuda/memory.h"
#include "runtime/plugins.h"

namespace glassrt {

class Engine {
 public:
  Engine(const Bytes& whole, const std::string& label, const GlassRTLoadOptions& options);

  // Of a context: its arena and its state.
  int64_t context_bytes(const Sizes& sizes) const;

 private:
  EngineFile file_;

 public:
  const Plan& plan = file_.plan;
  const std::string& manifest = file_.manifest;
  const int64_t memory_limit = file_.memory_limit;
  const Gpu gpu;
  std::string notice;
  std::vector<GlassRTTensorInfo> tensors;
  std::vector<Address> weights;
  int64_t weight_bytes = 0;
  std::vector<Module> kernels;
  std::optional<Module> set_condition, strided_copy;  // where the plan needs them
  std::deque<Plugin> plugins;                         // for each of the plan's host code

 private:
  void require_this_gpu(const std::string& label) const;
  void allocate_weights();
  void load_kernels();
  void load_weights_and_kernels();

  Allocation weight_memory_;
};

GlassRTShape as_c_shape(const Shape& shape);

}  // namespace glassrt
