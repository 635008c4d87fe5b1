// Runs TensorRT's plugins, as the host code of an engine's steps.
#pragma once

#include "glassrt/glassrt.h"

namespace glassrt::nvinfer {

GlassRTPluginHost pluginHost();

}  // namespace glassrt::nvinfer
