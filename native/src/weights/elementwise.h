// The elementwise actions of recipes. docs/architecture.md defines them.
#pragma once

#include "weights/array.h"

namespace glassrt {

struct Function;

// Refuses an unknown name, and operands that the function cannot take.
const Function& function_for(const std::string& name, const std::vector<DType>& operands);
// The operands broadcast to `shape`.
Array apply(const Function& function, const std::vector<Array>& operands, DType dtype,
            const Shape& shape);
Array converted(const Array& array, DType dtype);

}  // namespace glassrt
