#include "support/dtypes.h"

namespace glassrt {

DType dtype_named(std::string_view name) {
  using T = TypeInfo;
  static constexpr TypeInfo types[] = {
      {"float32", GLASSRT_FLOAT32, T::real, 32},
      {"float64", GLASSRT_FLOAT64, T::real, 64},
      {"float16", GLASSRT_FLOAT16, T::real, 16, 10, 15},
      {"bfloat16", GLASSRT_BFLOAT16, T::real, 16, 7, 127},
      {"bool", GLASSRT_BOOL, T::boolean, 8},
      {"int2", GLASSRT_INT2, T::signed_integer, 2},
      {"int4", GLASSRT_INT4, T::signed_integer, 4},
      {"int8", GLASSRT_INT8, T::signed_integer, 8},
      {"int16", GLASSRT_INT16, T::signed_integer, 16},
      {"int32", GLASSRT_INT32, T::signed_integer, 32},
      {"int64", GLASSRT_INT64, T::signed_integer, 64},
      {"uint2", GLASSRT_UINT2, T::unsigned_integer, 2},
      {"uint4", GLASSRT_UINT4, T::unsigned_integer, 4},
      {"uint8", GLASSRT_UINT8, T::unsigned_integer, 8},
      {"uint16", GLASSRT_UINT16, T::unsigned_integer, 16},
      {"uint32", GLASSRT_UINT32, T::unsigned_integer, 32},
      {"uint64", GLASSRT_UINT64, T::unsigned_integer, 64},
      {"float8_e4m3fn", GLASSRT_FLOAT8_E4M3FN, T::real, 8, 3, 7, Specials::nan_at_top},
      {"float8_e4m3fnuz", GLASSRT_FLOAT8_E4M3FNUZ, T::real, 8, 3, 8, Specials::nan_at_zero},
      {"float8_e5m2", GLASSRT_FLOAT8_E5M2, T::real, 8, 2, 15},
      {"float8_e5m2fnuz", GLASSRT_FLOAT8_E5M2FNUZ, T::real, 8, 2, 16, Specials::nan_at_zero},
      {"float8_e8m0fnu", GLASSRT_FLOAT8_E8M0, T::real, 8, 0, 127, Specials::exponent_only},
      {"float4_e2m1fn", GLASSRT_FLOAT4_E2M1, T::real, 4, 1, 1, Specials::none},
  };
  for (const TypeInfo& type : types) {
    if (name == type.name) return &type;
  }
  fail(GLASSRT_ERROR_FILE, "unknown element type '", name, "'");
}

}  // namespace glassrt
