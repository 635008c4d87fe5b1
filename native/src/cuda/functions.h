// Kernels loaded on a GPU, and their arguments packed for a launch or a graph's node.
#pragma once

#include <map>
#include <mutex>

#include "cuda/gpu.h"
#include "plan/plan.h"

namespace glassrt {

class Module {
 public:
  Module(const Gpu& gpu, const char* image, const std::string& entry);
  void allow_shared_memory(int64_t bytes) const;
  void prefer_shared_memory() const;

  Handle function = nullptr;

 private:
  Held held_;
  mutable int64_t allowed_bytes_ = 0;
};

struct KernelCall {
  // The driver reads as many bytes at each as that parameter has.
  std::vector<void*> pointers() const;

  Handle function = nullptr;
  Triple grid = {1, 1, 1}, block = {1, 1, 1};
  unsigned shared_bytes = 0;
  bool waits = false;  // for the kernel before it, and so may be launched early
  std::vector<uint64_t> words;
  std::map<size_t, EncodedTensorMap> tensor_maps;  // passed in place of some words
};

// A strided view of GPU memory. Its strides are in elements.
struct Placed {
  Address address = 0;
  DType dtype = nullptr;  // null for a tensor that is left out
  Shape shape, strides;
};

EncodedTensorMap encode_tensor_map(const Placed& view, const TmaTile& tile);

// The runtime's own kernels, which Python has too.
Module load_set_condition(const Gpu& gpu);
Module load_strided_copy(const Gpu& gpu);
// Copies the corner that two dense arrays have in common. None if that is empty.
std::optional<KernelCall> corner_copy(const Module& strided_copy, Address target,
                                      const Shape& target_shape, Address source,
                                      const Shape& source_shape, int item_bytes);

}  // namespace glassrt
