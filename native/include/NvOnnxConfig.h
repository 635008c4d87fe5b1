// Settings that TensorRT's samples keep for themselves. Nothing in GlassRT reads them.
#ifndef GLASSRT_NV_ONNX_CONFIG_H
#define GLASSRT_NV_ONNX_CONFIG_H

#include "NvInfer.h"

namespace nvonnxparser {

class IOnnxConfig {
 public:
  using Verbosity = int32_t;
  virtual nvinfer1::DataType getModelDtype() const = 0;
  virtual void setModelDtype(nvinfer1::DataType type) = 0;
  virtual char const* getModelFileName() const = 0;
  virtual void setModelFileName(char const* name) = 0;
  virtual char const* getTextFileName() const = 0;
  virtual void setTextFileName(char const* name) = 0;
  virtual char const* getFullTextFileName() const = 0;
  virtual void setFullTextFileName(char const* name) = 0;
  virtual Verbosity getVerbosityLevel() const = 0;
  virtual void setVerbosityLevel(Verbosity level) = 0;
  virtual void addVerbosity() = 0;
  virtual void reduceVerbosity() = 0;
  virtual bool getPrintLayerInfo() const = 0;
  virtual void setPrintLayerInfo(bool prints) = 0;
  virtual void destroy() { delete this; }
  virtual ~IOnnxConfig() = default;
};

}  // namespace nvonnxparser

#endif
