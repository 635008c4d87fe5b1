// Programs for release 8 include it out of habit. GlassRT reads only ONNX.
#include "NvInfer.h"
