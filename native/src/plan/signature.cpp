#include "plan/signature.h"

#include <cstring>

#include "support/advice.h"

namespace glassrt {
namespace {

Int element_of(const TensorSpec& spec, const Given& given, int64_t position) {
  require(given.values.has_value(), "the sizes depend on the elements of ", quote(spec.name),
          ", which has neither values nor an address");
  const size_t width = spec.dtype->bytes();
  require(static_cast<size_t>(position) < given.values->size() / width, quote(spec.name),
          " has no element ", position);
  uint64_t bits = 0;
  std::memcpy(&bits, given.values->data() + position * width, width);
  const Int top = Int{1} << (spec.dtype->bits - 1);
  return spec.dtype->kind == TypeInfo::signed_integer ? (bits ^ top) - top : bits;
}

std::string shapes_of(const Signature& signature, const std::vector<Given>& inputs) {
  std::string listed;
  for (size_t i = 0; i < inputs.size(); i++) {
    const TensorSpec& spec = signature.tensors[i];
    Shape shown = *inputs[i].shape;
    if (spec.holds_sizes) {
      shown.resize(product(shown));
      for (int64_t n = 0; n < std::ssize(shown); n++) {
        shown[n] = static_cast<int64_t>(element_of(spec, inputs[i], n));
      }
    }
    listed += text(i ? ", " : "", quote(spec.name), spec.holds_sizes ? " = " : " ", shown);
  }
  return listed;
}

}  // namespace

void check_profile(const Atoms& atoms, const TensorSpec& spec, const Shape& shape) {
  bool fits = shape.size() == spec.shape.size();
  for (size_t axis = 0; shape.size() == spec.shape.size() && axis < shape.size(); axis++) {
    const Dim& dim = spec.shape[axis];
    fits = fits && shape[axis] >= 0 && (!dim.is_fixed() || dim.constant == shape[axis]);
    if (spec.has_profile && (shape[axis] < spec.low[axis] || shape[axis] > spec.high[axis])) {
      fail(GLASSRT_ERROR_INPUT, "input ", quote(spec.name), " has shape ", shape,
           ", outside the engine's profile (", spec.low,
           spec.low == spec.high ? "" : text(" to ", spec.high),
           "). Build with shapes that cover it.");
    }
  }
  if (!fits) {
    fail(GLASSRT_ERROR_INPUT, "input ", quote(spec.name), " has shape ", shape,
         ", but the engine takes [", atoms.written(spec.shape), "]");
  }
}

void Signature::solve(const Atoms& atoms, const std::vector<Given>& inputs, Sizes& sizes) const {
  // Python would compile the model again for these shapes, to learn whether they are valid.
  const auto if_valid = [] {
    return text(". If the model allows that, build for it: ", advice::kBuildForShapes);
  };
  for (size_t i = 0; i < input_count; i++) {
    require(inputs[i].shape.has_value(), "input ", quote(tensors[i].name), " has no shape yet");
    for (size_t axis = 0; axis < tensors[i].shape.size(); axis++) {
      const std::optional<int> atom = tensors[i].shape[axis].atom();
      if (atom && atoms[*atom].source == Atom::shape && !sizes.has(*atom)) {
        sizes.set(*atom, (*inputs[i].shape)[axis]);
      }
    }
  }
  for (const HostValue& value : host_values) {
    sizes.set(value.symbol, element_of(tensors[value.input], inputs[value.input], value.position));
  }
  sizes.derive();
  for (size_t i = 0; i < input_count; i++) {
    const Shape& shape = *inputs[i].shape;
    for (size_t axis = 0; axis < shape.size(); axis++) {
      const Dim& dim = tensors[i].shape[axis];
      if (!atoms.on_device(dim) && sizes.exact(dim) != shape[axis]) {
        fail(GLASSRT_ERROR_INPUT, "input ", quote(tensors[i].name), " has shape ", shape,
             ", but axis ", axis, " (", atoms.written(dim), ") should be ", sizes.exact(dim),
             ", going by the other sizes", if_valid());
      }
    }
  }
  for (const auto& [left, right, message] : requirements) {
    if (sizes.exact(left) == sizes.exact(right)) continue;
    std::string said = message;
    const std::string sides = text("(", atoms.written(left), " and ", atoms.written(right), ")");
    if (const size_t at = said.find(sides); at != std::string::npos) {
      said.replace(at, sides.size(),
                   text("(", sizes.exact(left), " and ", sizes.exact(right), ")"));
    }
    fail_check(text(said, ", with inputs ", shapes_of(*this, inputs),
                    host_values.empty() ? if_valid() : ""));
  }
  for (const Dim& limit : index_limits) {
    if (sizes.exact(limit) < 0) {
      fail(GLASSRT_ERROR_NEEDS_PYTHON, "these sizes need 64-bit indices, and the engine has no ",
           "kernels for those. Python compiles them when it meets the sizes: ",
           advice::kRunInPython);
    }
  }
}

void Signature::fail_check(const std::string& message) const {
  for (const std::string& guess : guesses) {
    if (message.find(guess) != std::string::npos) {
      fail(GLASSRT_ERROR_NEEDS_PYTHON, message, ". The build had to guess here, and only Python ",
           "can compile the other case: ", advice::kRunInPython);
    }
  }
  fail(GLASSRT_ERROR_INPUT, message);
}

}  // namespace glassrt
