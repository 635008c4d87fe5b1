// An engine's inputs, outputs and state, and how concrete inputs give values to its symbols.
#pragma once

#include "plan/dims.h"
#include "support/dtypes.h"

namespace glassrt {

struct TensorSpec {
  std::string name;
  DType dtype = nullptr;
  Dims shape;
  bool has_profile = false;
  Shape low, high;
  Shape order;     // of the axes in memory
  Shape squeezed;  // the axes that a result lacks when the data makes them 1
  // For an output, the data decides its shape. An input grows with the state, as a mask does.
  bool on_device = false;
  bool holds_sizes = false;
  int buffer = -1;
};

struct Requirement {
  Dim left, right;
  std::string message;
};

struct HostValue {
  int symbol;
  int input;
  int64_t position;
};

struct StateTensor {
  std::string name;
  DType dtype;
  Dims shape;  // with all its room
  int axis;    // that it grows along, or -1
  int length;  // a position among the lengths, or -1
};

struct StateLength {
  int symbol;
  Dim room, after;
};

struct StateCondition {
  Dim holds;
  std::string message;
};

// What the caller has said of an input.
struct Given {
  std::optional<Shape> shape;
  std::optional<std::string> values;  // the bytes of one that holds sizes
};

struct Signature {
  std::vector<TensorSpec> tensors;  // the inputs, and then the outputs
  size_t input_count = 0;
  std::vector<Requirement> requirements;
  std::vector<HostValue> host_values;
  std::vector<std::string> guesses;  // the messages of checks that valid data can fail
  bool is_random = false;
  Dims index_limits;
  std::vector<StateTensor> state;
  std::vector<StateLength> lengths;
  std::vector<StateCondition> conditions;

  // Adds the values of the host's symbols to `sizes`, which has the capacities.
  void solve(const Atoms& atoms, const std::vector<Given>& inputs, Sizes& sizes) const;
  // Throws what a check with this message means, which may be that another program is needed.
  [[noreturn]] void fail_check(const std::string& message) const;
};

void check_profile(const Atoms& atoms, const TensorSpec& spec, const Shape& shape);

}  // namespace glassrt
