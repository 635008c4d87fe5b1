// Answers the compiler's questions about plugins. glassrt/plugins/tensorrt.py lists them.
#pragma once

#include "nvinfer/support/value.h"

namespace glassrt::nvinfer {

// [1, the answer], or [0, why there is none].
Value answerTo(Value const& question);

}  // namespace glassrt::nvinfer
