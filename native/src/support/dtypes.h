// Element types, by the names that NumPy and ml_dtypes give them.
#pragma once

#include "support/error.h"

namespace glassrt {

// What a small float makes of the codes at the ends of its range.
enum class Specials : uint8_t {
  ieee,         // the highest exponent is for infinities and NaNs
  nan_at_top,   // all ones is the NaN, and there is no infinity
  nan_at_zero,  // the negative zero is the NaN
  none,
  exponent_only,  // with no sign and no zero; all ones is the NaN
};

struct TypeInfo {
  enum Kind : uint8_t { boolean, signed_integer, unsigned_integer, real };

  const char* name;
  int32_t code;  // in the C interface
  Kind kind;
  int bits;
  int mantissa = 0;  // this and the rest are for floats of fewer than 32 bits
  int bias = 0;
  Specials specials = Specials::ieee;

  int bytes() const { return (bits + 7) / 8; }
  bool is_integer() const { return kind == signed_integer || kind == unsigned_integer; }
};

using DType = const TypeInfo*;

DType dtype_named(std::string_view name);

}  // namespace glassrt
