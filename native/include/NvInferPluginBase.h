// What TensorRT's plugin interfaces share: fields, sizes as expressions, and descriptors.
#ifndef GLASSRT_NV_INFER_PLUGIN_BASE_H
#define GLASSRT_NV_INFER_PLUGIN_BASE_H

#include "NvInferLegacyDims.h"

namespace nvinfer1 {

using PluginFormat = TensorFormat;

// clang-format off
enum class PluginFieldType : int32_t {
  kFLOAT16, kFLOAT32, kFLOAT64, kINT8, kINT16, kINT32, kCHAR, kDIMS, kUNKNOWN, kBF16, kINT64,
  kFP8, kINT4, kFP4
};
enum class DimensionOperation : int32_t {
  kSUM, kPROD, kMAX, kMIN, kSUB, kEQUAL, kLESS, kFLOOR_DIV, kCEIL_DIV
};
enum class PluginVersion : uint8_t { kV2, kV2_EXT, kV2_IOEXT, kV2_DYNAMICEXT };
enum class PluginCapabilityType : int32_t { kCORE, kBUILD, kRUNTIME };
enum class TensorRTPhase : int32_t { kBUILD, kRUNTIME };
// clang-format on

class PluginField {
 public:
  char const* name;
  void const* data;
  PluginFieldType type;
  int32_t length;  // in elements

  PluginField(char const* fieldName = nullptr, void const* fieldData = nullptr,
              PluginFieldType fieldType = PluginFieldType::kUNKNOWN,
              int32_t fieldLength = 0) noexcept
      : name(fieldName), data(fieldData), type(fieldType), length(fieldLength) {}
};

struct PluginFieldCollection {
#if __cplusplus >= 201402L  // before that, braces could no longer fill it
  int32_t nbFields = 0;
  PluginField const* fields = nullptr;
#else
  int32_t nbFields;
  PluginField const* fields;
#endif
};

// The builder that made it owns it.
class IDimensionExpr {
 public:
  virtual bool isConstant() const noexcept = 0;
  virtual bool isSizeTensor() const noexcept = 0;
  GLASSRT_PER_RELEASE glassrt_detail::Size getConstantValue() const noexcept {
    return static_cast<glassrt_detail::Size>(constantValue());
  }

 protected:
  virtual int64_t constantValue() const noexcept = 0;
  virtual ~IDimensionExpr() = default;
};

class IExprBuilder {
 public:
  virtual IDimensionExpr const* constant(int64_t value) noexcept = 0;
  virtual IDimensionExpr const* operation(DimensionOperation operation, IDimensionExpr const& first,
                                          IDimensionExpr const& second) noexcept = 0;
  // A size that the plugin writes into its output of this index.
  virtual IDimensionExpr const* declareSizeTensor(int32_t outputIndex, IDimensionExpr const& opt,
                                                  IDimensionExpr const& upper) noexcept = 0;

 protected:
  virtual ~IExprBuilder() = default;
};

class DimsExprs {
 public:
  int32_t nbDims;
  IDimensionExpr const* d[Dims64::MAX_DIMS];
};

class IPluginCreatorInterface : public IVersionedInterface {
 public:
  virtual char const* getPluginName() const = 0;
  virtual char const* getPluginVersion() const = 0;
  virtual char const* getPluginNamespace() const = 0;
  virtual PluginFieldCollection const* getFieldNames() = 0;
  // The release that it was compiled for. GlassRT also knows a library by this text.
  virtual char const* glassrtReleaseMark() const = 0;
  virtual void glassrtRegisteredIn(char const* /*pluginNamespace*/) {}
};

inline namespace GLASSRT_RELEASE_NAMESPACE {

struct PluginTensorDesc {
  Dims dims;
  DataType type;
  TensorFormat format;
  float scale;
};

struct DynamicPluginTensorDesc {
  PluginTensorDesc desc;  // with -1 for each size that is not known yet
  Dims min;
  Dims max;
  Dims opt;
};

}  // namespace GLASSRT_RELEASE_NAMESPACE
}  // namespace nvinfer1

#endif
