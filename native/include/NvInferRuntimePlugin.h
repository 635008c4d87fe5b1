// TensorRT's plugin interfaces. docs/plugins.md says when GlassRT calls which method.
#ifndef GLASSRT_NV_INFER_RUNTIME_PLUGIN_H
#define GLASSRT_NV_INFER_RUNTIME_PLUGIN_H

#include "NvInferPluginBase.h"

// Each interface has overloads that hide those of the one before it.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Woverloaded-virtual"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#ifdef __NVCC__
#pragma nv_diagnostic push
#pragma nv_diag_suppress 611, 997
#endif

// NOLINTBEGIN(misc-unused-parameters)
namespace nvinfer1 {
inline namespace GLASSRT_RELEASE_NAMESPACE {

// Its shapes, and those of the next two, leave out the first axis, which is the batch.
class IPluginV2 {
 public:
  virtual int32_t getTensorRTVersion() const { return glassrtVersion(PluginVersion::kV2); }
  virtual char const* getPluginType() const = 0;
  virtual char const* getPluginVersion() const = 0;
  virtual int32_t getNbOutputs() const = 0;
  virtual Dims getOutputDimensions(int32_t index, Dims const* inputs, int32_t nbInputs) = 0;
  virtual bool supportsFormat(DataType type, PluginFormat format) const = 0;
  virtual void configureWithFormat(Dims const* inputs, int32_t nbInputs, Dims const* outputs,
                                   int32_t nbOutputs, DataType type, PluginFormat format,
                                   int32_t maxBatchSize) = 0;
  virtual int32_t initialize() = 0;
  virtual void terminate() = 0;
  virtual size_t getWorkspaceSize(int32_t maxBatchSize) const = 0;
  virtual int32_t enqueue(int32_t batchSize, void const* const* inputs, void* const* outputs,
                          void* workspace, cudaStream_t stream) = 0;
  virtual size_t getSerializationSize() const = 0;
  virtual void serialize(void* buffer) const = 0;
  virtual void destroy() = 0;
  virtual IPluginV2* clone() const = 0;
  virtual void setPluginNamespace(char const* pluginNamespace) = 0;
  virtual char const* getPluginNamespace() const = 0;
  virtual ~IPluginV2() = default;

 protected:
  static int32_t glassrtVersion(PluginVersion kind) {
    return static_cast<int32_t>(kind) << 24 | NV_TENSORRT_VERSION;
  }
};

class IPluginV2Ext : public IPluginV2 {
 public:
  virtual DataType getOutputDataType(int32_t index, DataType const* inputTypes,
                                     int32_t nbInputs) const = 0;
  virtual bool isOutputBroadcastAcrossBatch(int32_t index, bool const* inputIsBroadcast,
                                            int32_t nbInputs) const {
    return false;
  }
  virtual bool canBroadcastInputAcrossBatch(int32_t index) const { return false; }
  virtual void configurePlugin(Dims const* inputs, int32_t nbInputs, Dims const* outputs,
                               int32_t nbOutputs, DataType const* inputTypes,
                               DataType const* outputTypes, bool const* inputIsBroadcast,
                               bool const* outputIsBroadcast, PluginFormat format,
                               int32_t maxBatchSize) = 0;
  virtual void attachToContext(cudnnContext* cudnn, cublasContext* cublas,
                               IGpuAllocator* allocator) {}
  virtual void detachFromContext() {}
  IPluginV2Ext* clone() const override = 0;

 protected:
  int32_t getTensorRTVersion() const override { return glassrtVersion(PluginVersion::kV2_EXT); }
  void configureWithFormat(Dims const*, int32_t, Dims const*, int32_t, DataType, PluginFormat,
                           int32_t) override {}
};

class IPluginV2IOExt : public IPluginV2Ext {
 public:
  virtual void configurePlugin(PluginTensorDesc const* inputs, int32_t nbInputs,
                               PluginTensorDesc const* outputs, int32_t nbOutputs) = 0;
  // Only the entries up to `position` are valid.
  virtual bool supportsFormatCombination(int32_t position, PluginTensorDesc const* tensors,
                                         int32_t nbInputs, int32_t nbOutputs) const = 0;

 protected:
  int32_t getTensorRTVersion() const override { return glassrtVersion(PluginVersion::kV2_IOEXT); }
  bool supportsFormat(DataType, PluginFormat) const override { return false; }
  void configurePlugin(Dims const*, int32_t, Dims const*, int32_t, DataType const*, DataType const*,
                       bool const*, bool const*, PluginFormat, int32_t) override {}
};

class IPluginV2DynamicExt : public IPluginV2Ext {
 public:
  static constexpr int32_t kFORMAT_COMBINATION_LIMIT = 100;
  IPluginV2DynamicExt* clone() const override = 0;
  virtual DimsExprs getOutputDimensions(int32_t index, DimsExprs const* inputs, int32_t nbInputs,
                                        IExprBuilder& builder) = 0;
  virtual bool supportsFormatCombination(int32_t position, PluginTensorDesc const* tensors,
                                         int32_t nbInputs, int32_t nbOutputs) = 0;
  virtual void configurePlugin(DynamicPluginTensorDesc const* inputs, int32_t nbInputs,
                               DynamicPluginTensorDesc const* outputs, int32_t nbOutputs) = 0;
  virtual size_t getWorkspaceSize(PluginTensorDesc const* inputs, int32_t nbInputs,
                                  PluginTensorDesc const* outputs, int32_t nbOutputs) const = 0;
  virtual int32_t enqueue(PluginTensorDesc const* inputDescs, PluginTensorDesc const* outputDescs,
                          void const* const* inputs, void* const* outputs, void* workspace,
                          cudaStream_t stream) = 0;

 protected:
  // Nothing calls these, but plugins for release 7 name them in `using` lines.
  int32_t getTensorRTVersion() const override {
    return glassrtVersion(PluginVersion::kV2_DYNAMICEXT);
  }
  Dims getOutputDimensions(int32_t, Dims const*, int32_t) override { return Dims{-1, {}}; }
  bool supportsFormat(DataType, PluginFormat) const override { return false; }
  void configurePlugin(Dims const*, int32_t, Dims const*, int32_t, DataType const*, DataType const*,
                       bool const*, bool const*, PluginFormat, int32_t) override {}
  size_t getWorkspaceSize(int32_t) const override { return 0; }
  int32_t enqueue(int32_t, void const* const*, void* const*, void*, cudaStream_t) override {
    return 1;
  }
};

class IPluginCreator : public IPluginCreatorInterface {
 public:
  virtual int32_t getTensorRTVersion() const { return NV_TENSORRT_VERSION; }
  virtual IPluginV2* createPlugin(char const* name, PluginFieldCollection const* fields) = 0;
  virtual IPluginV2* deserializePlugin(char const* name, void const* data, size_t length) = 0;
  virtual void setPluginNamespace(char const* pluginNamespace) = 0;
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN CREATOR_V1", 1, 0}; }

 private:
  char const* glassrtReleaseMark() const final { return GLASSRT_RELEASE_MARK; }
  void glassrtRegisteredIn(char const* name) final { setPluginNamespace(name); }
};

class IPluginCapability : public IVersionedInterface {};

class IPluginV3 : public IVersionedInterface {
 public:
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN", 1, 0}; }
  virtual IPluginCapability* getCapabilityInterface(PluginCapabilityType type) = 0;
  virtual IPluginV3* clone() = 0;
};

class IPluginResourceContext {
 public:
  virtual IGpuAllocator* getGpuAllocator() const = 0;
  virtual IErrorRecorder* getErrorRecorder() const = 0;
  virtual ~IPluginResourceContext() = default;
};

class IPluginV3OneCore : public IPluginCapability {
 public:
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN_V3ONE_CORE", 1, 0}; }
  virtual char const* getPluginName() const = 0;
  virtual char const* getPluginVersion() const = 0;
  virtual char const* getPluginNamespace() const = 0;
};

class IPluginV3OneBuild : public IPluginCapability {
 public:
  static constexpr int32_t kDEFAULT_FORMAT_COMBINATION_LIMIT = 100;
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN_V3ONE_BUILD", 1, 0}; }
  virtual int32_t getNbOutputs() const = 0;
  virtual int32_t getOutputDataTypes(DataType* outputTypes, int32_t nbOutputs,
                                     DataType const* inputTypes, int32_t nbInputs) const = 0;
  virtual int32_t getOutputShapes(DimsExprs const* inputs, int32_t nbInputs,
                                  DimsExprs const* shapeInputs, int32_t nbShapeInputs,
                                  DimsExprs* outputs, int32_t nbOutputs, IExprBuilder& builder) = 0;
  virtual bool supportsFormatCombination(int32_t position, DynamicPluginTensorDesc const* tensors,
                                         int32_t nbInputs, int32_t nbOutputs) = 0;
  virtual int32_t configurePlugin(DynamicPluginTensorDesc const* inputs, int32_t nbInputs,
                                  DynamicPluginTensorDesc const* outputs, int32_t nbOutputs) = 0;
  virtual size_t getWorkspaceSize(DynamicPluginTensorDesc const* inputs, int32_t nbInputs,
                                  DynamicPluginTensorDesc const* outputs, int32_t nbOutputs) const {
    return 0;
  }
  virtual int32_t getNbTactics() { return 0; }
  virtual int32_t getValidTactics(int32_t* tactics, int32_t nbTactics) { return 0; }
  virtual char const* getTimingCacheID() { return nullptr; }
  virtual int32_t getFormatCombinationLimit() { return kDEFAULT_FORMAT_COMBINATION_LIMIT; }
  virtual char const* getMetadataString() { return nullptr; }
};

class IPluginV3OneBuildV2 : public IPluginV3OneBuild {
 public:
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN_V3ONE_BUILD", 2, 0}; }
  // The input that this output changes in place, or -1.
  virtual int32_t getAliasedInput(int32_t outputIndex) { return -1; }
};

class IPluginV3OneRuntime : public IPluginCapability {
 public:
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN_V3ONE_RUNTIME", 1, 0}; }
  virtual int32_t setTactic(int32_t tactic) { return 0; }
  virtual int32_t onShapeChange(PluginTensorDesc const* inputs, int32_t nbInputs,
                                PluginTensorDesc const* outputs, int32_t nbOutputs) = 0;
  virtual int32_t enqueue(PluginTensorDesc const* inputDescs, PluginTensorDesc const* outputDescs,
                          void const* const* inputs, void* const* outputs, void* workspace,
                          cudaStream_t stream) = 0;
  virtual IPluginV3* attachToContext(IPluginResourceContext* context) = 0;
  virtual PluginFieldCollection const* getFieldsToSerialize() = 0;
};

class IPluginCreatorV3One : public IPluginCreatorInterface {
 public:
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN CREATOR_V3ONE", 1, 0}; }
  virtual IPluginV3* createPlugin(char const* name, PluginFieldCollection const* fields,
                                  TensorRTPhase phase) = 0;

 private:
  char const* glassrtReleaseMark() const final { return GLASSRT_RELEASE_MARK; }
};

}  // namespace GLASSRT_RELEASE_NAMESPACE
}  // namespace nvinfer1
// NOLINTEND(misc-unused-parameters)

#ifdef __NVCC__
#pragma nv_diagnostic pop
#endif
#pragma GCC diagnostic pop

#endif
