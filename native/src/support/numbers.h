// Arithmetic on sizes that a file or a caller gave, and that may therefore overflow.
#pragma once

#include "support/error.h"

namespace glassrt {

constexpr int64_t kAlignment = 256;

inline int64_t narrow(Int x) {
  require(INT64_MIN <= x && x <= INT64_MAX, "the size ", x, " does not fit 64 bits");
  return static_cast<int64_t>(x);
}

inline int64_t plus(int64_t a, int64_t b) { return narrow(Int{a} + b); }
inline int64_t times(int64_t a, int64_t b) { return narrow(Int{a} * b); }
inline int64_t ceil_div(int64_t x, int64_t unit) { return plus(x, unit - 1) / unit; }
inline int64_t aligned(int64_t x, int64_t unit = kAlignment) { return ceil_div(x, unit) * unit; }

inline int64_t product(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count = times(count, size);
  return count;
}

inline Shape dense_strides(const Shape& shape, int64_t item = 1) {
  Shape strides(shape.size());
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = item;
    item = times(item, shape[axis]);
  }
  return strides;
}

inline bool is_permutation_of_axes(const Shape& order, size_t rank) {
  std::vector<bool> seen(rank);
  for (const int64_t axis : order) {
    if (static_cast<size_t>(axis) >= rank || seen[axis]) return false;
    seen[axis] = true;
  }
  return order.size() == rank;
}

inline Shape permuted(const Shape& items, const Shape& order) {
  Shape result;
  for (const int64_t axis : order) result.push_back(items[axis]);
  return result;
}

}  // namespace glassrt
