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

// A plugin that began as a copy of one of TensorRT's includes a header that names the rest.
struct PriorBoxParameters {
  float *minSize, *maxSize, *aspectRatios;
  int32_t numMinSize, numMaxSize, numAspectRatios;
  bool flip, clip;
  float variance[4];
  int32_t imgH, imgW;
  float stepH, stepW, offset;
};

struct GridAnchorParameters {
  float minSize, maxSize, *aspectRatios;
  int32_t numAspectRatios, H, W;
  float variance[4];
};

struct RPROIParams {
  int32_t poolingH, poolingW, featureStride, preNmsTop, nmsMaxOut;
  int32_t anchorsRatioCount, anchorsScaleCount;
  float iouThreshold, minBoxSize, spatialScale;
};

struct softmaxTree {
  int32_t *leaf, n, *parent, *child, *group;
  char** name;
  int32_t groups, *groupSize, *groupOffset;
};

struct RegionParameters {
  int32_t num, coords, classes;
  softmaxTree* smTree;
};

}  // namespace plugin
}  // namespace nvinfer1

#endif
