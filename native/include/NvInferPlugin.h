// TensorRT's own plugins are operators of GlassRT's compiler: see docs/tensorrt-operators.md.
#ifndef GLASSRT_NV_INFER_PLUGIN_H
#define GLASSRT_NV_INFER_PLUGIN_H

#include "NvInfer.h"
#include "NvInferPluginUtils.h"

// It has nothing to register, and gives true.
extern "C" TENSORRTAPI bool initLibNvInferPlugins(void* logger, char const* pluginNamespace);

#endif
