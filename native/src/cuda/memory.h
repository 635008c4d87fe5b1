// GPU memory. The context must be current.
#pragma once

#include "cuda/gpu.h"

namespace glassrt {

class Allocation {
 public:
  Allocation() = default;
  Allocation(const Gpu& gpu, int64_t bytes);

  Address address = 0;

 private:
  Held held_;
};

// It grows inside a reserved address range, so that CUDA graphs stay valid.
class Arena {
 public:
  explicit Arena(const Gpu& gpu) : gpu_(gpu) {}
  Arena(const Arena&) = delete;
  ~Arena();  // nothing may still use it

  Address reserve(int64_t bytes);

 private:
  void map(int64_t bytes);

  const Gpu& gpu_;
  Address base_ = 0;
  int64_t span_ = 0, granule_ = 0, mapped_ = 0;
  std::vector<int64_t> chunks_;
};

}  // namespace glassrt
