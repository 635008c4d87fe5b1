// A strided view of host memory, which it keeps alive.
#pragma once

#include <memory>

#include "support/dtypes.h"
#include "support/numbers.h"

namespace glassrt {

struct Array {
  static Array allocate(DType dtype, const Shape& shape);  // dense, and not filled

  int64_t size() const { return product(shape); }
  int64_t bytes() const { return size() * dtype->bytes(); }

  Array dense() const;  // itself, or else a copy
  Array reshaped(const Shape& to) const;
  Array transposed(const Shape& order) const;
  Array sliced(const Shape& starts, const Shape& steps, const Shape& to) const;
  Array box(const Shape& starts, const Shape& to) const;
  Array broadcast(const Shape& to) const;
  void assign(const Array& source) const;  // which has its type and shape

  DType dtype = nullptr;
  Shape shape;
  Shape strides;  // in bytes
  char* data = nullptr;
  std::shared_ptr<void> owner;
};

}  // namespace glassrt
