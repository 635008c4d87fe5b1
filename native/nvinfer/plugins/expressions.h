// Records a plugin's shape rule, so that the compiler can replay it on its own dims.
#pragma once

#include <deque>

#include "NvInferPluginBase.h"
#include "nvinfer/support/value.h"

namespace glassrt::nvinfer {

class Expressions final : public nvinfer1::IExprBuilder {
 public:
  using Expr = nvinfer1::IDimensionExpr;

  // Each size is an integer, or a list of one: the number of a size that varies.
  std::vector<nvinfer1::DimsExprs> shapes(Value const& given);
  // Each size is the position of a step.
  Value positions(std::vector<nvinfer1::DimsExprs> const& shapes) const;
  // Each is [kind, a, b]: a DimensionOperation on two earlier steps, or one of Kind.
  Value steps() const;

  Expr const* constant(int64_t value) noexcept override;
  Expr const* operation(nvinfer1::DimensionOperation operation, Expr const& first,
                        Expr const& second) noexcept override;
  Expr const* declareSizeTensor(int32_t output, Expr const& opt,
                                Expr const& upper) noexcept override;

 private:
  // a is the value; a is the number of the size; a is an output, and the step b bounds it.
  enum Kind : int8_t { kConstant = -1, kVarying = -2, kSizeTensor = -3 };

  struct Step final : Expr {
    Step(int64_t kind, int64_t a, int64_t b) : kind(kind), a(a), b(b) {}
    bool isConstant() const noexcept override { return kind == kConstant; }
    bool isSizeTensor() const noexcept override { return kind == kSizeTensor; }
    int64_t constantValue() const noexcept override { return isConstant() ? a : INT32_MIN; }
    int64_t kind, a, b;
  };

  Step const* step(int64_t kind, int64_t a, int64_t b = 0);
  int64_t position(Expr const* expression) const;  // or -1

  std::deque<Step> steps_;
};

}  // namespace glassrt::nvinfer
