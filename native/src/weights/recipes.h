// How the weights that kernels read are made from the model's. See docs/architecture.md.
#pragma once

#include "container/tensor_files.h"
#include "weights/elementwise.h"

namespace glassrt {

struct Recipe;
using RecipePointer = std::shared_ptr<const Recipe>;
using NamedWeights = std::map<std::string, StoredArray>;

struct Recipe {
  enum Action : uint8_t {
    stored,
    reshape,
    transpose,
    slice,
    concat,
    pad,
    gather,
    bitcast,
    formula
  };

  Action action = formula;
  DType dtype = nullptr;
  Shape shape;
  std::vector<RecipePointer> operands;

  StoredArray array;
  const Function* function = nullptr;
  Shape starts;  // of a slice, or of a pad's operand in its result
  Shape steps;   // of a slice, or a transpose's order
  size_t axis = 0;
  Array fill;

  int depth = 1;
  int64_t paths = 1;
  int64_t largest = 0;  // in elements, of all that it computes

  int64_t bytes() const { return times(product(shape), dtype->bytes()); }
};

// Checks all that replaying them relies on.
std::vector<RecipePointer> read_recipes(std::span<const Json> items, const NamedWeights& weights,
                                        const std::vector<StoredArray>& literals);
Array replay(const Recipe& recipe);  // the result is dense

}  // namespace glassrt
