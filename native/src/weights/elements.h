// Converts elements of any type from and to the two that arithmetic uses, as NumPy would.
#pragma once

#include "support/dtypes.h"

namespace glassrt {

void decode(DType dtype, const char* source, int64_t count, double* values);
void decode(DType dtype, const char* source, int64_t count, int64_t* values);  // not a float
void encode(DType dtype, const double* values, int64_t count, char* target);
// The values of a uint64 are its bits.
void encode(DType dtype, const int64_t* values, int64_t count, char* target, bool are_unsigned);

// What an integer of that type keeps of a value.
int64_t wrapped(DType dtype, int64_t value);

}  // namespace glassrt
