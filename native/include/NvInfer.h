// Builds engines from ONNX. A builder starts the `glassrt` command, which does the work.
// There are no calls that add layers. See docs/cpp.md.
#ifndef GLASSRT_NV_INFER_H
#define GLASSRT_NV_INFER_H

#include "NvInferRuntime.h"

namespace nvinfer1 {

using BuilderFlags = uint32_t;
using NetworkDefinitionCreationFlags = uint32_t;
using TacticSources = uint32_t;

// The numbers are those of glassrt.trt and glassrt.trt8.
// clang-format off
enum class BuilderFlag : int32_t {
  kFP16, kINT8, kDEBUG, kGPU_FALLBACK, kREFIT, kDISABLE_TIMING_CACHE, kTF32, kSPARSE_WEIGHTS,
  kSAFETY_SCOPE, kOBEY_PRECISION_CONSTRAINTS, kPREFER_PRECISION_CONSTRAINTS, kDIRECT_IO,
  kREJECT_EMPTY_ALGORITHMS, kVERSION_COMPATIBLE, kEXCLUDE_LEAN_RUNTIME, kFP8,
  kERROR_ON_TIMING_CACHE_MISS, kBF16, kDISABLE_COMPILATION_CACHE, kSTRIP_PLAN, kREFIT_IDENTICAL,
  kWEIGHT_STREAMING, kINT4, kREFIT_INDIVIDUAL, kSTRICT_NANS, kMONITOR_MEMORY, kFP4,
  kEDITABLE_TIMING_CACHE, kDISTRIBUTIVE_INDEPENDENCE,
  kSTRICT_TYPES = kPREFER_PRECISION_CONSTRAINTS
};
enum class NetworkDefinitionCreationFlag : int32_t {
  kEXPLICIT_BATCH, kSTRONGLY_TYPED, kPREFER_JIT_PYTHON_PLUGINS, kPREFER_AOT_PYTHON_PLUGINS
};
enum class MemoryPoolType : int32_t {
  kWORKSPACE, kDLA_MANAGED_SRAM, kDLA_LOCAL_DRAM, kDLA_GLOBAL_DRAM, kTACTIC_DRAM,
  kTACTIC_SHARED_MEMORY
};
enum class TacticSource : int32_t {
  kCUBLAS, kCUBLAS_LT, kCUDNN, kEDGE_MASK_CONVOLUTIONS, kJIT_CONVOLUTIONS
};
enum class CalibrationAlgoType : int32_t {
  kLEGACY_CALIBRATION, kENTROPY_CALIBRATION, kENTROPY_CALIBRATION_2, kMINMAX_CALIBRATION
};
enum class HardwareCompatibilityLevel : int32_t { kNONE, kAMPERE_PLUS, kSAME_COMPUTE_CAPABILITY };
enum class RuntimePlatform : int32_t { kSAME_AS_BUILD, kWINDOWS_AMD64 };
enum class TilingOptimizationLevel : int32_t { kNONE, kFAST, kMODERATE, kFULL };
enum class PreviewFeature : int32_t {
  kPROFILE_SHARING_0806, kALIASED_PLUGIN_IO_10_03, kRUNTIME_ACTIVATION_RESIZE_10_10,
  kFASTER_DYNAMIC_SHAPES_0805, kDISABLE_EXTERNAL_TACTIC_SOURCES_FOR_CORE_0805
};
enum class LayerType : int32_t {
  kCONVOLUTION, kCAST, kACTIVATION, kPOOLING, kLRN, kSCALE, kSOFTMAX, kDECONVOLUTION,
  kCONCATENATION, kELEMENTWISE, kPLUGIN, kUNARY, kPADDING, kSHUFFLE, kREDUCE, kTOPK, kGATHER,
  kMATRIX_MULTIPLY, kRAGGED_SOFTMAX, kCONSTANT, kIDENTITY, kPLUGIN_V2, kSLICE, kSHAPE,
  kPARAMETRIC_RELU, kRESIZE, kTRIP_LIMIT, kRECURRENCE, kITERATOR, kLOOP_OUTPUT, kSELECT, kFILL,
  kQUANTIZE, kDEQUANTIZE, kCONDITION, kCONDITIONAL_INPUT, kCONDITIONAL_OUTPUT, kSCATTER, kEINSUM,
  kASSERTION, kONE_HOT, kNON_ZERO, kGRID_SAMPLE, kNMS, kREVERSE_SEQUENCE, kNORMALIZATION,
  kPLUGIN_V3, kSQUEEZE, kUNSQUEEZE, kCUMULATIVE, kDYNAMIC_QUANTIZE, kATTENTION_INPUT,
  kATTENTION_OUTPUT, kROTARY_EMBEDDING, kKV_CACHE_UPDATE, kMOE, kFULLY_CONNECTED
};
// clang-format on

class IInt8Calibrator {
 public:
  virtual int32_t getBatchSize() const = 0;
  // Sets an address on the GPU for each name, or gives false if no batch is left.
  virtual bool getBatch(void* bindings[], char const* names[], int32_t nbBindings) = 0;
  virtual void const* readCalibrationCache(size_t& length) = 0;
  virtual void writeCalibrationCache(void const* cache, size_t length) = 0;
  virtual CalibrationAlgoType getAlgorithm() = 0;
  virtual ~IInt8Calibrator() = default;
};

class IInt8EntropyCalibrator : public IInt8Calibrator {
 public:
  CalibrationAlgoType getAlgorithm() override { return CalibrationAlgoType::kENTROPY_CALIBRATION; }
};

class IInt8EntropyCalibrator2 : public IInt8Calibrator {
 public:
  CalibrationAlgoType getAlgorithm() override {
    return CalibrationAlgoType::kENTROPY_CALIBRATION_2;
  }
};

class IInt8MinMaxCalibrator : public IInt8Calibrator {
 public:
  CalibrationAlgoType getAlgorithm() override { return CalibrationAlgoType::kMINMAX_CALIBRATION; }
};

// Its network owns it.
class ITensor {
 public:
  virtual char const* getName() const noexcept = 0;
  virtual void setName(char const* name) noexcept = 0;
  virtual DataType getType() const noexcept = 0;
  virtual void setType(DataType type) noexcept = 0;
  GLASSRT_PER_RELEASE Dims getDimensions() const noexcept {
    return glassrt_detail::converted<Dims>(shape());
  }
  void setDimensions(Dims const& dims) noexcept {
    setShape(glassrt_detail::converted<Dims64>(dims));
  }
  virtual void setAllowedFormats(TensorFormats formats) noexcept = 0;
  virtual bool setDynamicRange(float min, float max) noexcept = 0;
  virtual bool dynamicRangeIsSet() const noexcept = 0;
  virtual bool isShapeTensor() const noexcept = 0;
  virtual bool isExecutionTensor() const noexcept = 0;
  virtual bool isNetworkInput() const noexcept = 0;
  virtual bool isNetworkOutput() const noexcept = 0;

 protected:
  virtual Dims64 shape() const noexcept = 0;
  virtual void setShape(Dims64 const& dims) noexcept = 0;
  virtual ~ITensor() = default;
};

// A node of the model. Its network owns it.
class ILayer {
 public:
  virtual char const* getName() const noexcept = 0;
  virtual LayerType getType() const noexcept = 0;
  virtual int32_t getNbInputs() const noexcept = 0;
  virtual int32_t getNbOutputs() const noexcept = 0;
  virtual ITensor* getInput(int32_t index) const noexcept = 0;
  virtual ITensor* getOutput(int32_t index) const noexcept = 0;
  virtual void setPrecision(DataType type) noexcept = 0;
  virtual void setOutputType(int32_t index, DataType type) noexcept = 0;

 protected:
  virtual ~ILayer() = default;
};

class INetworkDefinition : public glassrt_detail::Owned {
 public:
  virtual char const* getName() const noexcept = 0;
  virtual void setName(char const* name) noexcept = 0;
  virtual int32_t getNbInputs() const noexcept = 0;
  virtual int32_t getNbOutputs() const noexcept = 0;
  virtual int32_t getNbLayers() const noexcept = 0;
  virtual ITensor* getInput(int32_t index) const noexcept = 0;
  virtual ITensor* getOutput(int32_t index) const noexcept = 0;
  virtual ILayer* getLayer(int32_t index) const noexcept = 0;
  virtual void markOutput(ITensor& tensor) noexcept = 0;
  virtual void unmarkOutput(ITensor& tensor) noexcept = 0;
  bool hasImplicitBatchDimension() const noexcept { return false; }
};

// Its builder owns it.
class IOptimizationProfile {
 public:
  bool setDimensions(char const* name, OptProfileSelector selector, Dims const& dims) noexcept {
    return setShape(name, selector, glassrt_detail::converted<Dims64>(dims));
  }
  GLASSRT_PER_RELEASE Dims getDimensions(char const* name,
                                         OptProfileSelector selector) const noexcept {
    return glassrt_detail::converted<Dims>(shape(name, selector));
  }
  virtual bool setShapeValues(char const* name, OptProfileSelector selector, int32_t const* values,
                              int32_t count) noexcept = 0;
  virtual bool setShapeValuesV2(char const* name, OptProfileSelector selector,
                                int64_t const* values, int32_t count) noexcept = 0;
  virtual bool isValid() const noexcept = 0;

 protected:
  virtual bool setShape(char const* name, OptProfileSelector selector,
                        Dims64 const& dims) noexcept = 0;
  virtual Dims64 shape(char const* name, OptProfileSelector selector) const noexcept = 0;
  virtual ~IOptimizationProfile() = default;
};

class ITimingCache : public glassrt_detail::Owned {
 public:
  virtual IHostMemory* serialize() const noexcept = 0;
  virtual bool combine(ITimingCache const& other, bool ignoreMismatch) noexcept = 0;
};

class IBuilderConfig : public glassrt_detail::Owned {
 public:
  virtual BuilderFlags getFlags() const noexcept = 0;
  virtual void setFlags(BuilderFlags flags) noexcept = 0;
  bool getFlag(BuilderFlag flag) const noexcept { return (getFlags() & bit(flag)) != 0; }
  void setFlag(BuilderFlag flag) noexcept { setFlags(getFlags() | bit(flag)); }
  void clearFlag(BuilderFlag flag) noexcept { setFlags(getFlags() & ~bit(flag)); }
  virtual int32_t addOptimizationProfile(IOptimizationProfile const* profile) noexcept = 0;
  virtual int32_t getNbOptimizationProfiles() const noexcept = 0;
  virtual void setInt8Calibrator(IInt8Calibrator* calibrator) noexcept = 0;
  virtual IInt8Calibrator* getInt8Calibrator() const noexcept = 0;
  virtual bool setCalibrationProfile(IOptimizationProfile const* profile) noexcept = 0;
  virtual void setBuilderOptimizationLevel(int32_t level) noexcept = 0;
  virtual void setProfilingVerbosity(ProfilingVerbosity verbosity) noexcept = 0;
  virtual TacticSources getTacticSources() const noexcept = 0;
  virtual bool setTacticSources(TacticSources sources) noexcept = 0;
  virtual ITimingCache* createTimingCache(void const* data, size_t size) const noexcept = 0;
  virtual bool setTimingCache(ITimingCache const& cache, bool ignoreMismatch) noexcept = 0;
  virtual ITimingCache const* getTimingCache() const noexcept = 0;
  // Asking for DLA fails the build.
  virtual void setDefaultDeviceType(DeviceType type) noexcept = 0;

  // These have no effect.
  void setMemoryPoolLimit(MemoryPoolType, size_t) noexcept {}
  void setMaxWorkspaceSize(size_t) noexcept {}
  void setProfileStream(cudaStream_t) noexcept {}
  void setAvgTimingIterations(int32_t) noexcept {}
  void setMinTimingIterations(int32_t) noexcept {}
  void setMaxAuxStreams(int32_t) noexcept {}
  void setDLACore(int32_t) noexcept {}
  void setPreviewFeature(PreviewFeature, bool) noexcept {}
  void setHardwareCompatibilityLevel(HardwareCompatibilityLevel) noexcept {}

 private:
  static BuilderFlags bit(BuilderFlag flag) noexcept { return 1U << static_cast<uint32_t>(flag); }
};

class IBuilder : public glassrt_detail::Owned {
 public:
  virtual INetworkDefinition* createNetworkV2(NetworkDefinitionCreationFlags flags) noexcept = 0;
  virtual IBuilderConfig* createBuilderConfig() noexcept = 0;
  virtual IOptimizationProfile* createOptimizationProfile() noexcept = 0;
  virtual IHostMemory* buildSerializedNetwork(INetworkDefinition& network,
                                              IBuilderConfig& config) noexcept = 0;
  virtual ICudaEngine* buildEngineWithConfig(INetworkDefinition& network,
                                             IBuilderConfig& config) noexcept = 0;
  virtual ILogger* getLogger() const noexcept = 0;
  IPluginRegistry& getPluginRegistry() noexcept { return *glassrt_tensorrt_registry(); }
  bool platformHasFastFp16() const noexcept { return true; }
  bool platformHasFastInt8() const noexcept { return true; }
  bool platformHasTf32() const noexcept { return true; }
  int32_t getNbDLACores() const noexcept { return 0; }

  // These have no effect.
  void setMaxBatchSize(int32_t) noexcept {}
  bool setMaxThreads(int32_t) noexcept { return true; }
  void setGpuAllocator(IGpuAllocator*) noexcept {}
  void setErrorRecorder(IErrorRecorder*) noexcept {}
};

}  // namespace nvinfer1

extern "C" TENSORRTAPI nvinfer1::IBuilder* glassrt_tensorrt_builder(nvinfer1::ILogger* logger,
                                                                    int32_t release) noexcept;

namespace nvinfer1 {

static inline IBuilder* createInferBuilder(ILogger& logger) noexcept {
  return glassrt_tensorrt_builder(&logger, NV_TENSORRT_MAJOR);
}

}  // namespace nvinfer1

#endif
