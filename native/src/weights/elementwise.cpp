#include "weights/elementwise.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <type_traits>

#include "support/threads.h"
#include "weights/elements.h"

namespace glassrt {

// Floats are computed as doubles and then rounded, which for these functions gives the very bits
// that float32 arithmetic does. Integers are computed in 128 bits, and then wrapped.
struct Function {
  template <class Value>
  using Loop = void (*)(Value* a, const Value* b, const Value* c, int64_t count, DType type);

  const char* name;
  size_t arity;
  Loop<double> on_reals;      // null if it takes none
  Loop<int64_t> on_integers;  // null if they become floats first
};

namespace {

constexpr int64_t kLanes = 512;
constexpr int64_t kLanesForAThread = 256 * kLanes;

template <class Formula>
constexpr Function::Loop<double> reals(Formula /*formula*/) {
  return [](double* a, const double* b, const double* c, int64_t count, DType /*type*/) {
    for (int64_t i = 0; i < count; i++) a[i] = Formula()(a[i], b[i], c[i]);
  };
}

template <class Formula>
constexpr Function::Loop<int64_t> integers(Formula /*formula*/) {
  return [](int64_t* a, const int64_t* b, const int64_t* c, int64_t count, DType type) {
    const bool is_unsigned = type->code == GLASSRT_UINT64;
    const auto wide = [=](int64_t x) { return is_unsigned ? Int{static_cast<uint64_t>(x)} : x; };
    for (int64_t i = 0; i < count; i++) {
      a[i] = wrapped(type, static_cast<int64_t>(Formula()(wide(a[i]), wide(b[i]), wide(c[i]))));
    }
  };
}

template <class Formula>
constexpr Function both(const char* name, size_t arity, Formula formula) {
  return {name, arity, reals(formula), integers(formula)};
}

uint64_t low_bits(Int x) { return static_cast<uint64_t>(x); }

#define FORMULA(...) \
  [](auto a, [[maybe_unused]] auto b, [[maybe_unused]] auto c) { return (__VA_ARGS__); }

// NOLINTBEGIN(misc-redundant-expression): x != x finds a NaN, and compiles for integers too
constexpr Function kFunctions[] = {
    both("cast", 1, FORMULA(a)),
    both("add", 2, FORMULA(a + b)),
    both("sub", 2, FORMULA(a - b)),
    {"mul", 2, reals(FORMULA(a* b)), integers(FORMULA(low_bits(a) * low_bits(b)))},
    {"div", 2, reals(FORMULA(a / b)), integers(FORMULA(b != 0 ? a / b : 0))},
    both("minimum", 2, FORMULA(a < b || a != a ? a : b)),
    both("maximum", 2, FORMULA(a > b || a != a ? a : b)),
    both("neg", 1, FORMULA(-a)),
    {"abs", 1, reals(FORMULA(std::fabs(a))), integers(FORMULA(a < 0 ? -a : a))},
    {"floor", 1, reals(FORMULA(std::floor(a))), integers(FORMULA(a))},
    {"ceil", 1, reals(FORMULA(std::ceil(a))), integers(FORMULA(a))},
    {"round", 1, reals(FORMULA(std::nearbyint(a))), integers(FORMULA(a))},
    {"sqrt", 1, reals(FORMULA(std::sqrt(a))), nullptr},
    both("less", 2, FORMULA(a < b)),
    both("less_equal", 2, FORMULA(a <= b)),
    both("equal", 2, FORMULA(a == b)),
    both("is_nan", 1, FORMULA(a != a)),
    both("where", 3, FORMULA(a != 0 ? b : c)),
    {"and", 2, nullptr, integers(FORMULA(a& b))},
    {"or", 2, nullptr, integers(FORMULA(a | b))},
    {"xor", 2, nullptr, integers(FORMULA(a ^ b))},
    {"not", 1, nullptr,
     [](int64_t* a, const int64_t*, const int64_t*, int64_t count, DType type) {
       const int64_t flipped = type->kind == TypeInfo::boolean ? 1 : -1;
       for (int64_t i = 0; i < count; i++) a[i] = wrapped(type, a[i] ^ flipped);
     }},
    {"shift_left", 2, nullptr, integers(FORMULA(low_bits(b) < 64 ? low_bits(a) << b : 0))},
    {"shift_right", 2, nullptr, integers(FORMULA(a >> std::min<uint64_t>(low_bits(b), 64)))},
};
// NOLINTEND(misc-redundant-expression)

#undef FORMULA

// The type that the arithmetic is in. A `where` has its condition first.
DType common_type(const Function& function, const std::vector<DType>& operands) {
  const auto narrower = [](DType a, DType b) {
    const auto rank = [](DType x) {
      return std::tuple(x->kind == TypeInfo::real, x->is_integer(), x->bits);
    };
    return rank(a) < rank(b);
  };
  return *std::max_element(operands.begin() + (function.arity == 3), operands.end(), narrower);
}

// Each operand is one element, or is dense and has the result's shape.
template <class Value>
void compute(Function::Loop<Value> loop, DType type, const std::vector<Array>& operands,
             const Array& result) {
  [[maybe_unused]] const bool rounds = type->bits <= 32 && result.dtype->code != GLASSRT_FLOAT32;
  in_threads(result.size(), kLanesForAThread, [&](int64_t start, int64_t end) {
    std::array<std::array<Value, kLanes>, 3> lanes = {};
    for (int64_t first = start; first < end; first += kLanes) {
      const int64_t count = std::min(kLanes, end - first);
      for (size_t i = 0; i < operands.size(); i++) {
        const Array& x = operands[i];
        if (!x.shape.empty()) {
          decode(x.dtype, x.data + first * x.dtype->bytes(), count, lanes[i].data());
        } else if (i == 0 || first == start) {
          decode(x.dtype, x.data, 1, lanes[i].data());
          lanes[i].fill(Value{lanes[i][0]});
        }
      }
      Value* values = lanes[0].data();
      loop(values, lanes[1].data(), lanes[2].data(), count, type);
      char* target = result.data + first * result.dtype->bytes();
      if constexpr (std::is_same_v<Value, double>) {
        for (int64_t i = 0; rounds && i < count; i++) values[i] = static_cast<float>(values[i]);
        encode(result.dtype, values, count, target);
      } else {
        encode(result.dtype, values, count, target, type->code == GLASSRT_UINT64);
      }
    }
  });
}

}  // namespace

const Function& function_for(const std::string& name, const std::vector<DType>& operands) {
  for (const Function& function : kFunctions) {
    if (name != function.name) continue;
    expect(operands.size() == function.arity, "a weight's ", name, " has the wrong operands");
    const bool is_real = common_type(function, operands)->kind == TypeInfo::real;
    expect(function.on_reals != nullptr || !is_real, "a weight's ", name, " cannot take floats");
    expect(function.arity != 3 || operands[0]->kind != TypeInfo::real, "a condition is a float");
    return function;
  }
  fail(GLASSRT_ERROR_FILE, "a weight's recipe has the unknown action '", name, "'");
}

Array apply(const Function& function, const std::vector<Array>& operands, DType dtype,
            const Shape& shape) {
  std::vector<DType> types;
  std::vector<Array> flat;
  for (const Array& x : operands) {
    types.push_back(x.dtype);
    flat.push_back(x.size() == 1 ? x.reshaped({}) : x.broadcast(shape).dense());
  }
  const DType type = common_type(function, types);
  Array result = Array::allocate(dtype, shape);
  if (type->kind == TypeInfo::real || function.on_integers == nullptr) {
    compute(function.on_reals, type, flat, result);
  } else {
    compute(function.on_integers, type, flat, result);
  }
  return result;
}

Array converted(const Array& array, DType dtype) {
  return array.dtype == dtype ? array : apply(kFunctions[0], {array}, dtype, array.shape);
}

}  // namespace glassrt
