#include "nvinfer/plugins/expressions.h"

#include <algorithm>
#include <optional>

#include "nvinfer/support/failures.h"

namespace glassrt::nvinfer {
namespace {

using nvinfer1::DimensionOperation;
using nvinfer1::DimsExprs;
constexpr int32_t kMostAxes = nvinfer1::Dims64::MAX_DIMS;

int64_t floorDivided(int64_t a, int64_t b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }

std::optional<int64_t> folded(DimensionOperation operation, int64_t a, int64_t b) {
  switch (operation) {
    case DimensionOperation::kSUM: return a + b;
    case DimensionOperation::kPROD: return a * b;
    case DimensionOperation::kMAX: return std::max(a, b);
    case DimensionOperation::kMIN: return std::min(a, b);
    case DimensionOperation::kSUB: return a - b;
    case DimensionOperation::kEQUAL: return a == b;
    case DimensionOperation::kLESS: return a < b;
    case DimensionOperation::kFLOOR_DIV:
      return b != 0 ? floorDivided(a, b) : std::optional<int64_t>();
    case DimensionOperation::kCEIL_DIV:
      return b != 0 ? -floorDivided(-a, b) : std::optional<int64_t>();
  }
  return {};
}

}  // namespace

std::vector<DimsExprs> Expressions::shapes(Value const& given) {
  std::vector<DimsExprs> made;
  for (Value const& shape : given.items()) {
    if (shape.items().size() > kMostAxes) fail("TensorRT's plugins take at most 8 axes");
    DimsExprs& dims = made.emplace_back();
    for (Value const& size : shape.items()) {
      dims.d[dims.nbDims++] =
          size.isList() ? step(kVarying, size[0].integer()) : constant(size.integer());
    }
  }
  return made;
}

Value Expressions::positions(std::vector<DimsExprs> const& shapes) const {
  Value::List all;
  for (DimsExprs const& shape : shapes) {
    std::string const output = "its shape rule gave output " + std::to_string(all.size());
    if (shape.nbDims < 0 || shape.nbDims > kMostAxes) fail(output + " no valid rank");
    Sizes own;
    for (int32_t axis = 0; axis < shape.nbDims; ++axis) {
      own.push_back(position(shape.d[axis]));
      if (own.back() < 0) fail(output + " no size for axis " + std::to_string(axis));
    }
    all.emplace_back(own);
  }
  return all;
}

Value Expressions::steps() const {
  Value::List all;
  for (Step const& step : steps_) all.push_back(list(step.kind, step.a, step.b));
  return all;
}

Expressions::Expr const* Expressions::constant(int64_t value) noexcept {
  return step(kConstant, value);
}

// Plugins ask whether a result is constant, so constants are folded here too.
Expressions::Expr const* Expressions::operation(DimensionOperation operation, Expr const& first,
                                                Expr const& second) noexcept {
  int64_t const a = position(&first);
  int64_t const b = position(&second);
  if (a < 0 || b < 0) return nullptr;
  if (first.isConstant() && second.isConstant()) {
    auto const value = folded(operation, first.getConstantValue(), second.getConstantValue());
    return value ? constant(*value) : nullptr;
  }
  return step(static_cast<int64_t>(operation), a, b);
}

Expressions::Expr const* Expressions::declareSizeTensor(int32_t output, Expr const& /*opt*/,
                                                        Expr const& upper) noexcept {
  return position(&upper) < 0 ? nullptr : step(kSizeTensor, output, position(&upper));
}

// Equal expressions are one object, as plugins that compare pointers expect.
Expressions::Step const* Expressions::step(int64_t kind, int64_t a, int64_t b) {
  for (Step const& step : steps_) {
    if (step.kind == kind && step.a == a && step.b == b) return &step;
  }
  return &steps_.emplace_back(kind, a, b);
}

int64_t Expressions::position(Expr const* expression) const {
  auto const found = std::find_if(steps_.begin(), steps_.end(),
                                  [&](Step const& step) { return &step == expression; });
  return found == steps_.end() ? -1 : found - steps_.begin();
}

}  // namespace glassrt::nvinfer
