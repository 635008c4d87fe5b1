#include "weights/elements.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace glassrt {
namespace {

constexpr int kDoubleMantissa = 52, kDoubleBias = 1023;

template <class T>
T load(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class T, class Value, class Convert>
void read_each(const char* source, int64_t count, Value* values, Convert convert) {
  for (int64_t i = 0; i < count; i++) values[i] = convert(load<T>(source + i * sizeof(T)));
}

template <class T, class Value, class Convert>
void write_each(const Value* values, int64_t count, char* target, Convert convert) {
  for (int64_t i = 0; i < count; i++) {
    const T element = static_cast<T>(convert(values[i]));
    std::memcpy(target + i * sizeof(T), &element, sizeof(T));
  }
}

// Floats of fewer than 32 bits. One pair of routines serves all eight kinds of them.
class SmallFloat {
 public:
  explicit SmallFloat(DType type)
      : specials_(type->specials),
        mantissa_(type->mantissa),
        bias_(type->bias),
        sign_(specials_ == Specials::exponent_only ? 0 : 1U << (type->bits - 1)),
        ones_(sign_ != 0 ? sign_ - 1 : 0xFF),
        infinity_(ones_ >> mantissa_ << mantissa_),
        largest_(specials_ == Specials::ieee                                         ? infinity_ - 1
                 : specials_ == Specials::nan_at_zero || specials_ == Specials::none ? ones_
                                                                                     : ones_ - 1),
        smallest_(std::ldexp(1.0, 1 - bias_ - mantissa_)) {}

  double value(uint32_t code) const {
    const uint32_t size = code & ones_;
    double result = 0;
    if (size > largest_) {
      result = specials_ == Specials::ieee && size == infinity_ ? INFINITY : NAN;
    } else if (specials_ == Specials::nan_at_zero && code == sign_) {
      result = NAN;
    } else if (size >> mantissa_ == 0 && sign_ != 0) {
      result = size * smallest_;
    } else {
      const uint64_t bits = (uint64_t{size} << (kDoubleMantissa - mantissa_)) + rebias();
      result = load<double>(&bits);
    }
    const uint64_t bits = load<uint64_t>(&result) | uint64_t{(code & sign_) != 0} << 63;
    return load<double>(&bits);
  }

  // To the nearest, with ties to even. Ordinary values meet no branch that depends on their sign.
  uint32_t code(double x) const {
    const uint32_t sign = sign_ * static_cast<uint32_t>(load<uint64_t>(&x) >> 63);
    if (std::isnan(x) || (sign_ == 0 && !(x > 0))) return nan(sign);
    const double size = std::fabs(x);
    uint64_t rounded = 0;
    if (size < smallest_ * (1U << mantissa_)) {
      const double anchor = 0x1p52 * smallest_,
                   sum = anchor + size;  // whose last bit is `smallest_`
      rounded = load<uint64_t>(&sum) - load<uint64_t>(&anchor);
    } else {
      const int dropped = kDoubleMantissa - mantissa_;
      const uint64_t bits = load<uint64_t>(&size) - rebias();
      const uint64_t odd = mantissa_ == 0 ? 1 : bits >> dropped & 1;
      rounded = (bits + (uint64_t{1} << (dropped - 1)) - 1 + odd) >> dropped;
    }
    if (rounded > largest_) {
      if (specials_ == Specials::none) return sign | largest_;
      return specials_ == Specials::ieee ? sign | infinity_ : nan(sign);
    }
    return rounded == 0 && specials_ == Specials::nan_at_zero ? 0 : sign | rounded;
  }

 private:
  uint64_t rebias() const { return static_cast<uint64_t>(kDoubleBias - bias_) << kDoubleMantissa; }

  uint32_t nan(uint32_t sign) const {
    switch (specials_) {
      case Specials::ieee: return sign | infinity_ | 1U << (mantissa_ - 1);
      case Specials::nan_at_zero: return sign_;
      case Specials::none: return sign ^ sign_;
      default: return sign | ones_;
    }
  }

  Specials specials_;
  int mantissa_, bias_;
  uint32_t sign_, ones_, infinity_, largest_;  // codes
  double smallest_;
};

template <class Value, class Convert>
void read_integers(DType dtype, const char* source, int64_t count, Value* values, Convert convert) {
  const auto own = [&](uint64_t bits) {
    return convert(wrapped(dtype, static_cast<int64_t>(bits)));
  };
  switch (dtype->bytes()) {
    case 1: return read_each<uint8_t>(source, count, values, own);
    case 2: return read_each<uint16_t>(source, count, values, own);
    case 4: return read_each<uint32_t>(source, count, values, own);
    default: return read_each<uint64_t>(source, count, values, own);
  }
}

// `convert` gives the bits of each element.
template <class Value, class Convert>
void write_bits(DType dtype, const Value* values, int64_t count, char* target, Convert convert) {
  const uint64_t mask = ~uint64_t{0} >> (64 - dtype->bits);
  const auto own = [&](Value value) { return static_cast<uint64_t>(convert(value)) & mask; };
  switch (dtype->bytes()) {
    case 1: return write_each<uint8_t>(values, count, target, own);
    case 2: return write_each<uint16_t>(values, count, target, own);
    case 4: return write_each<uint32_t>(values, count, target, own);
    default: return write_each<uint64_t>(values, count, target, own);
  }
}

// A float that no integer can hold has no defined result, but C++ must not be asked for one.
uint64_t truncated(double x) {
  if (x >= 0 && x < 0x1p64) return static_cast<uint64_t>(x);
  return x < 0 && x >= -0x1p63 ? static_cast<int64_t>(x) : INT64_MIN;
}

template <class Integer>
void integers_as_floats(DType dtype, const int64_t* values, int64_t count, char* target) {
  const auto own = [](int64_t value) { return static_cast<Integer>(value); };
  if (dtype->bits == 64) return write_each<double>(values, count, target, own);
  if (dtype->bits == 32) return write_each<float>(values, count, target, own);
  const SmallFloat format(dtype);
  write_bits(dtype, values, count, target,
             [&](int64_t value) { return format.code(static_cast<float>(own(value))); });
}

}  // namespace

int64_t wrapped(DType dtype, int64_t value) {
  if (dtype->kind == TypeInfo::boolean) return value != 0;
  const int spare = 64 - dtype->bits;
  const uint64_t top = static_cast<uint64_t>(value) << spare;
  return dtype->kind == TypeInfo::signed_integer ? static_cast<int64_t>(top) >> spare
                                                 : static_cast<int64_t>(top >> spare);
}

void decode(DType dtype, const char* source, int64_t count, double* values) {
  const auto widen = [](auto x) { return static_cast<double>(x); };
  if (dtype->code == GLASSRT_UINT64) return read_each<uint64_t>(source, count, values, widen);
  if (dtype->kind != TypeInfo::real) return read_integers(dtype, source, count, values, widen);
  if (dtype->bits == 64) return read_each<double>(source, count, values, widen);
  if (dtype->bits == 32) return read_each<float>(source, count, values, widen);
  const auto value = [format = SmallFloat(dtype)](uint32_t code) { return format.value(code); };
  if (dtype->bits == 16) return read_each<uint16_t>(source, count, values, value);
  read_each<uint8_t>(source, count, values, value);
}

void decode(DType dtype, const char* source, int64_t count, int64_t* values) {
  read_integers(dtype, source, count, values, [](int64_t x) { return x; });
}

void encode(DType dtype, const double* values, int64_t count, char* target) {
  const auto same = [](double x) { return x; };
  if (dtype->kind == TypeInfo::boolean) return write_each<bool>(values, count, target, same);
  if (dtype->is_integer()) return write_bits(dtype, values, count, target, truncated);
  if (dtype->bits == 64) return write_each<double>(values, count, target, same);
  if (dtype->bits == 32) return write_each<float>(values, count, target, same);
  // NumPy rounds a double to float16 at once, and ml_dtypes goes through float32.
  const bool at_once = dtype->code == GLASSRT_FLOAT16;
  write_bits(dtype, values, count, target, [at_once, format = SmallFloat(dtype)](double x) {
    return format.code(at_once ? x : static_cast<float>(x));
  });
}

void encode(DType dtype, const int64_t* values, int64_t count, char* target, bool are_unsigned) {
  const auto same = [](int64_t x) { return x; };
  if (dtype->kind == TypeInfo::boolean) return write_each<bool>(values, count, target, same);
  if (dtype->is_integer()) return write_bits(dtype, values, count, target, same);
  if (are_unsigned) return integers_as_floats<uint64_t>(dtype, values, count, target);
  integers_as_floats<int64_t>(dtype, values, count, target);
}

}  // namespace glassrt
