// Parameters that other people's plugins borrow from TensorRT's.
#ifndef GLASSRT_NV_INFER_PLUGIN_UTILS_H
#define GLASSRT_NV_INFER_PLUGIN_UTILS_H

#include "NvInferRuntimeCommon.h"

namespace nvinfer1 {
namespace plugin {

struct NMSParameters {
  bool shareLocation;
  int32_t backgroundLabelId, numClasses, topK, keepTopK;
  float scoreThreshold, iouThreshold;
  bool isNormalized;
};

}  // namespace plugin
}  // namespace nvinfer1

#endif
