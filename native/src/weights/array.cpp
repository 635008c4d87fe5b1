#include "weights/array.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "support/threads.h"

namespace glassrt {
namespace {

constexpr int64_t kTile = 32;  // on a side, so that a transpose reads and writes whole cache lines
constexpr int64_t kElementsForAThread = 1 << 18;

struct Axis {
  int64_t size = 1, target = 0, source = 0;  // the last two are strides
};

// At least two, with neighbours merged where both arrays allow it.
std::vector<Axis> merged_axes(const Array& target, const Array& source) {
  std::vector<Axis> axes(2);
  for (size_t i = 0; i < target.shape.size(); i++) {
    const Axis axis{target.shape[i], target.strides[i], source.strides[i]};
    if (axis.size == 1) continue;
    Axis& last = axes.back();
    if (last.target == axis.size * axis.target && last.source == axis.size * axis.source) {
      last = {last.size * axis.size, axis.target, axis.source};
    } else {
      axes.push_back(axis);
    }
  }
  return axes;
}

template <int64_t Width>
void copy_rows(char* target, const char* source, Axis rows, Axis columns) {
  if (columns.target == Width && columns.source == Width) {
    for (int64_t row = 0; row < rows.size; row++) {
      std::memcpy(target + row * rows.target, source + row * rows.source, columns.size * Width);
    }
    return;
  }
  for (int64_t first = 0; first < columns.size; first += kTile) {
    const int64_t end = std::min(columns.size, first + kTile);
    for (int64_t row = 0; row < rows.size; row++) {
      for (int64_t column = first; column < end; column++) {
        std::memcpy(target + row * rows.target + column * columns.target,
                    source + row * rows.source + column * columns.source, Width);
      }
    }
  }
}

}  // namespace

Array Array::allocate(DType dtype, const Shape& shape) {
  const size_t bytes = times(product(shape), dtype->bytes());
  const std::shared_ptr<char[]> memory(new char[bytes]);
  return {dtype, shape, dense_strides(shape, dtype->bytes()), memory.get(), memory};
}

void Array::assign(const Array& source) const {
  if (size() == 0) return;
  std::vector<Axis> outer = merged_axes(*this, source);
  const Axis columns = outer.back();
  outer.pop_back();
  // The rows of a tile go along the axis that is nearest in the source.
  const auto nearest = std::min_element(outer.rbegin(), outer.rend(), [](Axis a, Axis b) {
    return std::pair(a.size == 1, std::abs(a.source)) < std::pair(b.size == 1, std::abs(b.source));
  });
  const Axis rows = *nearest;
  *nearest = {ceil_div(rows.size, kTile), kTile * rows.target, kTile * rows.source};

  int64_t bands = 1;
  for (const Axis& axis : outer) bands *= axis.size;
  const int width = dtype->bytes();
  const auto copy = width == 1   ? copy_rows<1>
                    : width == 2 ? copy_rows<2>
                    : width == 4 ? copy_rows<4>
                                 : copy_rows<8>;
  in_threads(bands, ceil_div(kElementsForAThread, size() / bands), [&](int64_t first, int64_t end) {
    for (int64_t band = first; band < end; band++) {
      int64_t rest = band, to = 0, from = 0;
      Axis own = rows;
      for (auto axis = outer.rbegin(); axis != outer.rend(); ++axis) {
        const int64_t index = rest % axis->size;
        rest /= axis->size, to += index * axis->target, from += index * axis->source;
        if (axis == nearest) own.size = std::min(kTile, rows.size - index * kTile);
      }
      copy(data + to, source.data + from, own, columns);
    }
  });
}

Array Array::dense() const {
  const Shape wanted = dense_strides(shape, dtype->bytes());
  for (size_t axis = 0; axis < shape.size(); axis++) {
    if (shape[axis] != 1 && strides[axis] != wanted[axis]) {
      Array copy = allocate(dtype, shape);
      copy.assign(*this);
      return copy;
    }
  }
  return *this;
}

Array Array::reshaped(const Shape& to) const {
  Array view = dense();
  view.shape = to;
  view.strides = dense_strides(to, dtype->bytes());
  return view;
}

Array Array::transposed(const Shape& order) const {
  return {dtype, permuted(shape, order), permuted(strides, order), data, owner};
}

Array Array::sliced(const Shape& starts, const Shape& steps, const Shape& to) const {
  Array view = *this;
  view.shape = to;
  for (size_t axis = 0; axis < to.size() && view.size() > 0; axis++) {
    view.data += starts[axis] * strides[axis];
    if (to[axis] > 1) view.strides[axis] *= steps[axis];
  }
  return view;
}

Array Array::box(const Shape& starts, const Shape& to) const {
  return sliced(starts, Shape(to.size(), 1), to);
}

Array Array::broadcast(const Shape& to) const {
  Array view{dtype, to, Shape(to.size()), data, owner};
  for (size_t axis = 0; axis < shape.size(); axis++) {
    if (shape[axis] != 1) view.strides[to.size() - shape.size() + axis] = strides[axis];
  }
  return view;
}

}  // namespace glassrt
