#include "weights/recipes.h"

#include <algorithm>
#include <cstring>

#include "support/threads.h"
#include "weights/elements.h"

namespace glassrt {
namespace {

constexpr int64_t kBytesForAThread = 4 << 20;

Array read_stored(const StoredArray& stored) {
  Array array = Array::allocate(stored.dtype, stored.shape);
  const int bits = stored.dtype->bits, in_a_byte = stored.bit_packed ? 8 / bits : 1;
  const int64_t count = array.size();
  in_threads(stored.bytes.size(), kBytesForAThread, [&](int64_t first, int64_t end) {
    const Bytes part = stored.bytes.part(first, end - first);
    if (in_a_byte == 1) return part.copy_to(array.data + first);
    int64_t next = first * in_a_byte;
    for (const char byte : part.copy()) {
      for (int shift = 0; shift < 8 && next < count; shift += bits) {
        array.data[next++] = static_cast<char>(byte >> shift & ((1 << bits) - 1));
      }
    }
  });
  return array;
}

Array concatenated(const Recipe& recipe, const std::vector<Array>& pieces) {
  Array result = Array::allocate(recipe.dtype, recipe.shape);
  Shape corner(recipe.shape.size());
  for (const Array& piece : pieces) {
    result.box(corner, piece.shape).assign(converted(piece, recipe.dtype));
    corner[recipe.axis] += piece.shape[recipe.axis];
  }
  return result;
}

Array padded(const Recipe& recipe, const Array& x) {
  Array result = Array::allocate(x.dtype, recipe.shape);
  result.assign(recipe.fill.broadcast(recipe.shape));
  Shape to, from, kept;
  for (size_t axis = 0; axis < x.shape.size(); axis++) {
    const int64_t before = std::clamp(recipe.starts[axis], -x.shape[axis], recipe.shape[axis]);
    to.push_back(std::max<int64_t>(before, 0));
    from.push_back(std::max<int64_t>(-before, 0));
    kept.push_back(std::min(x.shape[axis] - from[axis], recipe.shape[axis] - to[axis]));
  }
  result.box(to, kept).assign(x.box(from, kept));
  return result;
}

Array gathered(const Recipe& recipe, const Array& x, const Array& index) {
  std::vector<int64_t> places(index.size());
  decode(index.dtype, index.data, index.size(), places.data());
  Array result = Array::allocate(x.dtype, recipe.shape);
  const int64_t length = x.shape[recipe.axis], count = index.size();
  const int64_t row = dense_strides(x.shape, x.dtype->bytes())[recipe.axis];
  in_threads(
      result.bytes() / row, ceil_div(kBytesForAThread, row), [&](int64_t first, int64_t end) {
        for (int64_t i = first; i < end; i++) {
          const int64_t place = places[i % count];
          if (0 <= place && place < length) {
            std::memcpy(result.data + i * row, x.data + (i / count * length + place) * row, row);
          } else {
            std::memset(result.data + i * row, 0, row);
          }
        }
      });
  return result;
}

// Computes each part once, and lets go of it after its last reader.
class Replayer {
 public:
  explicit Replayer(const Recipe& root) { count_readers(root); }

  Array result_of(const Recipe& recipe) {
    Part& part = parts_[&recipe];
    if (part.array.dtype == nullptr) part.array = converted(compute(recipe), recipe.dtype);
    return --part.readers == 0 ? std::move(part.array) : part.array;
  }

 private:
  struct Part {
    int readers = 0;
    Array array;
  };

  void count_readers(const Recipe& recipe) {
    if (parts_[&recipe].readers++ > 0) return;
    for (const RecipePointer& operand : recipe.operands) count_readers(*operand);
  }

  Array compute(const Recipe& recipe) {
    if (product(recipe.shape) == 0) return Array::allocate(recipe.dtype, recipe.shape);
    std::vector<Array> x;
    for (const RecipePointer& operand : recipe.operands) x.push_back(result_of(*operand));
    switch (recipe.action) {
      case Recipe::stored: return read_stored(recipe.array);
      case Recipe::reshape: return x[0].reshaped(recipe.shape);
      case Recipe::transpose: return x[0].transposed(recipe.steps);
      case Recipe::slice: return x[0].sliced(recipe.starts, recipe.steps, recipe.shape);
      case Recipe::concat: return concatenated(recipe, x);
      case Recipe::pad: return padded(recipe, x[0]);
      case Recipe::gather: return gathered(recipe, x[0].dense(), x[1].dense());
      case Recipe::bitcast: return x[0].dtype = recipe.dtype, x[0];
      default: return apply(*recipe.function, x, recipe.dtype, recipe.shape);
    }
  }

  std::map<const Recipe*, Part> parts_;
};

}  // namespace

Array replay(const Recipe& recipe) { return Replayer(recipe).result_of(recipe).dense(); }

}  // namespace glassrt
