// Loads engines and runs them, with named tensors or with bindings. See docs/cpp.md.
// Nothing throws: a failure is a line in the log, and false, null or Dims with nbDims of -1.
#ifndef GLASSRT_NV_INFER_RUNTIME_H
#define GLASSRT_NV_INFER_RUNTIME_H

#include "NvInferRuntimeCommon.h"

namespace nvinfer1 {

// clang-format off
enum class OptProfileSelector : int32_t { kMIN, kOPT, kMAX };
enum class ExecutionContextAllocationStrategy : int32_t {
  kSTATIC, kON_PROFILE_CHANGE, kUSER_MANAGED
};
enum class ProfilingVerbosity : int32_t {
  kLAYER_NAMES_ONLY, kNONE, kDETAILED, kDEFAULT = kLAYER_NAMES_ONLY, kVERBOSE = kDETAILED
};
enum class DeviceType : int32_t { kGPU, kDLA };
enum class EngineCapability : int32_t { kSTANDARD, kSAFETY, kDLA_STANDALONE, kDEFAULT = kSTANDARD };
enum class WeightsRole : int32_t { kKERNEL, kBIAS, kSHIFT, kSCALE, kCONSTANT, kANY };
enum class TempfileControlFlag : int32_t { kALLOW_IN_MEMORY_FILES, kALLOW_TEMPORARY_FILES };
// clang-format on
using TempfileControlFlags = uint32_t;

// How many members an enumeration has.
template <typename Enum>
constexpr int32_t EnumMax() noexcept;
template <>
constexpr int32_t EnumMax<OptProfileSelector>() noexcept {
  return 3;
}
template <>
constexpr int32_t EnumMax<DataType>() noexcept {
  return 12;
}
template <>
constexpr int32_t EnumMax<TensorFormat>() noexcept {
  return 13;
}

class IHostMemory : public glassrt_detail::Owned {
 public:
  virtual void* data() const noexcept = 0;
  virtual size_t size() const noexcept = 0;
  DataType type() const noexcept { return DataType::kUINT8; }
};

class IProfiler {
 public:
  virtual void reportLayerTime(char const* layerName, float milliseconds) = 0;
  virtual ~IProfiler() = default;
};

class IStreamReader {
 public:
  virtual int64_t read(void* destination, int64_t nbBytes) = 0;
  virtual ~IStreamReader() = default;
};

namespace glassrt_detail {

class OutputAllocator {
 public:
  virtual void* reallocateOutput(char const* /*name*/, void* /*memory*/, uint64_t /*size*/,
                                 uint64_t /*alignment*/) {
    return nullptr;
  }
  virtual void* reallocateOutputAsync(char const* name, void* memory, uint64_t size,
                                      uint64_t alignment, cudaStream_t /*stream*/) {
    return reallocateOutput(name, memory, size, alignment);
  }
  virtual void notifyShape64(char const* name, Dims64 const& dims) = 0;
  virtual ~OutputAllocator() = default;
};

}  // namespace glassrt_detail

inline namespace GLASSRT_RELEASE_NAMESPACE {

class IOutputAllocator : public glassrt_detail::OutputAllocator {
 public:
  virtual void notifyShape(char const* name, Dims const& dims) = 0;

 private:
  void notifyShape64(char const* name, Dims64 const& dims) final {
    notifyShape(name, glassrt_detail::converted<Dims>(dims));
  }
};

}  // namespace GLASSRT_RELEASE_NAMESPACE

class IExecutionContext;

class ICudaEngine : public glassrt_detail::Owned {
 public:
  // A context always has memory of its own.
  virtual IExecutionContext* createExecutionContext(
      ExecutionContextAllocationStrategy strategy = {}) noexcept = 0;
  IExecutionContext* createExecutionContextWithoutDeviceMemory() noexcept {
    return createExecutionContext();
  }
  // Only for an engine from buildEngineWithConfig. A loaded one does not keep its file.
  virtual IHostMemory* serialize() const noexcept = 0;
  virtual char const* getName() const noexcept = 0;
  virtual size_t getDeviceMemorySize() const noexcept = 0;
  int64_t getDeviceMemorySizeV2() const noexcept {
    return static_cast<int64_t>(getDeviceMemorySize());
  }
  virtual int32_t getNbOptimizationProfiles() const noexcept = 0;
  virtual bool hasImplicitBatchDimension() const noexcept = 0;
  virtual int32_t getMaxBatchSize() const noexcept = 0;
  int32_t getNbAuxStreams() const noexcept { return 0; }

  virtual int32_t getNbIOTensors() const noexcept = 0;
  virtual char const* getIOTensorName(int32_t index) const noexcept = 0;
  virtual TensorIOMode getTensorIOMode(char const* name) const noexcept = 0;
  virtual DataType getTensorDataType(char const* name) const noexcept = 0;
  virtual TensorFormat getTensorFormat(char const* name, int32_t profile = 0) const noexcept = 0;
  virtual int32_t getTensorBytesPerComponent(char const* name,
                                             int32_t profile = 0) const noexcept = 0;
  int32_t getTensorComponentsPerElement(char const*, int32_t = 0) const noexcept { return 1; }
  int32_t getTensorVectorizedDim(char const*, int32_t = 0) const noexcept { return -1; }
  virtual bool isShapeInferenceIO(char const* name) const noexcept = 0;
  TensorLocation getTensorLocation(char const* name) const noexcept {
    return isShapeInferenceIO(name) ? TensorLocation::kHOST : TensorLocation::kDEVICE;
  }
  GLASSRT_PER_RELEASE Dims getTensorShape(char const* name) const noexcept {
    return glassrt_detail::converted<Dims>(shape(name));
  }
  GLASSRT_PER_RELEASE Dims getProfileShape(char const* name, int32_t profile,
                                           OptProfileSelector selector) const noexcept {
    return glassrt_detail::converted<Dims>(profileShape(name, profile, selector));
  }
  virtual int64_t const* getProfileTensorValuesV2(char const* name, int32_t profile,
                                                  OptProfileSelector selector) const noexcept = 0;

  // Bindings are the tensors by position, repeated for each profile.
  int32_t getNbBindings() const noexcept { return getNbIOTensors() * getNbOptimizationProfiles(); }
  virtual int32_t getBindingIndex(char const* name) const noexcept = 0;
  virtual char const* getBindingName(int32_t binding) const noexcept = 0;
  virtual char const* tensorOfBinding(int32_t binding) const noexcept = 0;
  bool bindingIsInput(int32_t binding) const noexcept {
    return getTensorIOMode(tensorOfBinding(binding)) == TensorIOMode::kINPUT;
  }
  DataType getBindingDataType(int32_t binding) const noexcept {
    return getTensorDataType(tensorOfBinding(binding));
  }
  TensorFormat getBindingFormat(int32_t binding) const noexcept {
    return getTensorFormat(tensorOfBinding(binding));
  }
  int32_t getBindingBytesPerComponent(int32_t binding) const noexcept {
    return getTensorBytesPerComponent(tensorOfBinding(binding));
  }
  int32_t getBindingComponentsPerElement(int32_t) const noexcept { return 1; }
  int32_t getBindingVectorizedDim(int32_t) const noexcept { return -1; }
  bool isExecutionBinding(int32_t) const noexcept { return true; }
  bool isShapeBinding(int32_t binding) const noexcept {
    return isShapeInferenceIO(tensorOfBinding(binding));
  }
  TensorLocation getLocation(int32_t binding) const noexcept {
    return getTensorLocation(tensorOfBinding(binding));
  }
  GLASSRT_PER_RELEASE Dims getBindingDimensions(int32_t binding) const noexcept {
    return getTensorShape(tensorOfBinding(binding));
  }
  GLASSRT_PER_RELEASE Dims getProfileDimensions(int32_t binding, int32_t profile,
                                                OptProfileSelector selector) const noexcept {
    return getProfileShape(tensorOfBinding(binding), profile, selector);
  }

 protected:
  virtual Dims64 shape(char const* name) const noexcept = 0;
  virtual Dims64 profileShape(char const* name, int32_t profile,
                              OptProfileSelector selector) const noexcept = 0;
};

// For one thread at a time.
class IExecutionContext : public glassrt_detail::Owned {
 public:
  virtual ICudaEngine const& getEngine() const noexcept = 0;
  virtual bool setOptimizationProfile(int32_t profile) noexcept = 0;
  bool setOptimizationProfileAsync(int32_t profile, cudaStream_t) noexcept {
    return setOptimizationProfile(profile);
  }
  virtual int32_t getOptimizationProfile() const noexcept = 0;

  bool setInputShape(char const* name, Dims const& dims) noexcept {
    return setShape(name, glassrt_detail::converted<Dims64>(dims));
  }
  GLASSRT_PER_RELEASE Dims getTensorShape(char const* name) const noexcept {
    return glassrt_detail::converted<Dims>(shape(name));
  }
  GLASSRT_PER_RELEASE Dims getTensorStrides(char const* name) const noexcept {
    return glassrt_detail::converted<Dims>(strides(name));
  }
  virtual int64_t getMaxOutputSize(char const* name) const noexcept = 0;
  // How many inputs the outputs' shapes still wait for, with the first few names. -1 is an error.
  virtual int32_t inferShapes(int32_t nbMaxNames, char const** names) noexcept = 0;
  virtual bool allInputDimensionsSpecified() const noexcept = 0;
  virtual bool allInputShapesSpecified() const noexcept = 0;

  virtual bool setTensorAddress(char const* name, void* data) noexcept = 0;
  bool setInputTensorAddress(char const* name, void const* data) noexcept {
    return setTensorAddress(name, const_cast<void*>(data));
  }
  bool setOutputTensorAddress(char const* name, void* data) noexcept {
    return setTensorAddress(name, data);
  }
  virtual void const* getTensorAddress(char const* name) const noexcept = 0;
  void* getOutputTensorAddress(char const* name) const noexcept {
    return const_cast<void*>(getTensorAddress(name));
  }
  virtual bool setOutputAllocator(char const* name,
                                  glassrt_detail::OutputAllocator* allocator) noexcept = 0;
  GLASSRT_PER_RELEASE IOutputAllocator* getOutputAllocator(char const* name) const noexcept {
    return static_cast<IOutputAllocator*>(outputAllocator(name));
  }
  // It is recorded at the end of each run.
  virtual bool setInputConsumedEvent(cudaEvent_t event) noexcept = 0;
  virtual bool enqueueV3(cudaStream_t stream) noexcept = 0;

  bool setBindingDimensions(int32_t binding, Dims const& dims) noexcept {
    return setInputShape(getEngine().tensorOfBinding(binding), dims);
  }
  GLASSRT_PER_RELEASE Dims getBindingDimensions(int32_t binding) const noexcept {
    return getTensorShape(getEngine().tensorOfBinding(binding));
  }
  GLASSRT_PER_RELEASE Dims getStrides(int32_t binding) const noexcept {
    return getTensorStrides(getEngine().tensorOfBinding(binding));
  }
  virtual bool setInputShapeBinding(int32_t binding, int32_t const* values) noexcept = 0;
  virtual bool enqueueV2(void* const* bindings, cudaStream_t stream,
                         cudaEvent_t* inputConsumed) noexcept = 0;
  virtual bool executeV2(void* const* bindings) noexcept = 0;
  // The batch size counts only if the engine's batch is implicit.
  bool enqueue(int32_t batchSize, void* const* bindings, cudaStream_t stream,
               cudaEvent_t* inputConsumed) noexcept {
    return setBatch(batchSize) && enqueueV2(bindings, stream, inputConsumed);
  }
  bool execute(int32_t batchSize, void* const* bindings) noexcept {
    return setBatch(batchSize) && executeV2(bindings);
  }

  // These have no effect.
  virtual void setProfiler(IProfiler* profiler) noexcept = 0;
  void setName(char const*) noexcept {}
  void setDebugSync(bool) noexcept {}
  void setDeviceMemory(void*) noexcept {}
  void setDeviceMemoryV2(void*, int64_t) noexcept {}
  void setAuxStreams(cudaStream_t*, int32_t) noexcept {}
  void setErrorRecorder(IErrorRecorder*) noexcept {}

 protected:
  virtual bool setShape(char const* name, Dims64 const& dims) noexcept = 0;
  virtual bool setBatch(int32_t batchSize) noexcept = 0;
  virtual Dims64 shape(char const* name) const noexcept = 0;
  virtual Dims64 strides(char const* name) const noexcept = 0;
  virtual glassrt_detail::OutputAllocator* outputAllocator(char const* name) const noexcept = 0;
};

class IRuntime : public glassrt_detail::Owned {
 public:
  // The last parameter was a factory of plugins in release 7.
  virtual ICudaEngine* deserializeCudaEngine(void const* data, size_t size,
                                             void const* unused = nullptr) noexcept = 0;
  virtual ICudaEngine* deserializeCudaEngine(IStreamReader& reader) noexcept = 0;
  virtual ILogger* getLogger() const noexcept = 0;
  IPluginRegistry& getPluginRegistry() noexcept { return *glassrt_tensorrt_registry(); }

  // These have no effect.
  int32_t getNbDLACores() const noexcept { return 0; }
  int32_t getDLACore() const noexcept { return -1; }
  void setDLACore(int32_t) noexcept {}
  bool getEngineHostCodeAllowed() const noexcept { return false; }
  void setEngineHostCodeAllowed(bool) noexcept {}
  bool setMaxThreads(int32_t) noexcept { return true; }
  void setGpuAllocator(IGpuAllocator*) noexcept {}
  void setErrorRecorder(IErrorRecorder*) noexcept {}
};

}  // namespace nvinfer1

extern "C" TENSORRTAPI nvinfer1::IRuntime* glassrt_tensorrt_runtime(nvinfer1::ILogger* logger,
                                                                    int32_t release) noexcept;

namespace nvinfer1 {

static inline IRuntime* createInferRuntime(ILogger& logger) noexcept {
  return glassrt_tensorrt_runtime(&logger, NV_TENSORRT_MAJOR);
}

// There is none. TensorRT's samples name it whether they refit or not.
class IRefitter : public glassrt_detail::Owned {};

static inline IRefitter* createInferRefitter(ICudaEngine&, ILogger& logger) noexcept {
  logger.log(ILogger::Severity::kERROR, "refitting needs Python: `glassrt exec --refitFromOnnx`");
  return nullptr;
}

}  // namespace nvinfer1

#endif
