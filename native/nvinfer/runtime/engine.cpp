#include "nvinfer/runtime/engine.h"

#include <algorithm>

namespace glassrt::nvinfer {
namespace {

using nvinfer1::DataType;
using nvinfer1::OptProfileSelector;
using nvinfer1::TensorIOMode;

// By the numbers of DataType. Those of 4 bits are missing, because libglassrt does not pack them.
constexpr std::array<int32_t, 12> kTypes{GLASSRT_FLOAT32,
                                         GLASSRT_FLOAT16,
                                         GLASSRT_INT8,
                                         GLASSRT_INT32,
                                         GLASSRT_BOOL,
                                         GLASSRT_UINT8,
                                         GLASSRT_FLOAT8_E4M3FN,
                                         GLASSRT_BFLOAT16,
                                         GLASSRT_INT64,
                                         -1,
                                         -1,
                                         GLASSRT_FLOAT8_E8M0};

DataType typeOf(GlassRTTensorInfo const& tensor) {
  auto const* const found = std::find(kTypes.begin(), kTypes.end(), tensor.dtype);
  if (found == kTypes.end()) {
    fail(quoted(tensor.name) + " has a type that only glassrt/glassrt.h can pass");
  }
  return static_cast<DataType>(found - kTypes.begin());
}

class HostMemory final : public nvinfer1::IHostMemory {
 public:
  explicit HostMemory(std::string data) : data_(std::move(data)) {}
  void* data() const noexcept override { return data_.data(); }
  size_t size() const noexcept override { return data_.size(); }

 private:
  mutable std::string data_;
};

class Engine final : public nvinfer1::ICudaEngine {
 public:
  Engine(std::shared_ptr<Loaded> loaded, std::string file)
      : loaded_(std::move(loaded)), file_(std::move(file)) {
    for (GlassRTTensorInfo const* tensor : loaded_->tensors) typeOf(*tensor);
    for (int32_t profile = 0; profile < getNbOptimizationProfiles(); ++profile) {
      std::string const suffix = profile != 0 ? " [profile " + std::to_string(profile) + "]" : "";
      for (GlassRTTensorInfo const* tensor : loaded_->tensors)
        bindings_.push_back(tensor->name + suffix);
    }
  }

  nvinfer1::IExecutionContext* createExecutionContext(
      nvinfer1::ExecutionContextAllocationStrategy /*strategy*/) noexcept override {
    return attempt<nvinfer1::IExecutionContext*>(nullptr, [&] { return newContext(loaded_); });
  }

  nvinfer1::IHostMemory* serialize() const noexcept override {
    return attempt<nvinfer1::IHostMemory*>(nullptr, [&] {
      if (file_.empty()) fail("an engine keeps no copy of the bytes that it was loaded from");
      return newHostMemory(file_);
    });
  }

  char const* getName() const noexcept override { return loaded_->name.c_str(); }
  size_t getDeviceMemorySize() const noexcept override {
    return std::max<int64_t>(0, glassrt_engine_context_bytes(loaded_->engine.get()));
  }
  int32_t getNbOptimizationProfiles() const noexcept override {
    return static_cast<int32_t>(loaded_->profiles.size());
  }
  bool hasImplicitBatchDimension() const noexcept override {
    return loaded_->implicitBatch.has_value();
  }
  int32_t getMaxBatchSize() const noexcept override { return loaded_->implicitBatch.value_or(1); }
  int32_t getNbIOTensors() const noexcept override {
    return static_cast<int32_t>(loaded_->tensors.size());
  }

  char const* getIOTensorName(int32_t index) const noexcept override {
    return has(index, getNbIOTensors(), "tensor") ? loaded_->tensors[index]->name : nullptr;
  }

  TensorIOMode getTensorIOMode(char const* name) const noexcept override {
    int32_t const index =
        name != nullptr ? glassrt_engine_find_tensor(loaded_->engine.get(), name) : -1;
    if (index < 0) return TensorIOMode::kNONE;
    return loaded_->tensors[index]->is_input != 0 ? TensorIOMode::kINPUT : TensorIOMode::kOUTPUT;
  }

  DataType getTensorDataType(char const* name) const noexcept override {
    loaded_->mayMistakeInt64 = false;
    return attempt(DataType::kFLOAT, [&] { return typeOf(loaded_->tensor(name)); });
  }

  nvinfer1::TensorFormat getTensorFormat(char const* name,
                                         int32_t /*profile*/) const noexcept override {
    return attempt(nvinfer1::TensorFormat::kLINEAR, [&] {
      auto const found = loaded_->formats.find(loaded_->tensor(name).name);
      return found != loaded_->formats.end() ? found->second : nvinfer1::TensorFormat::kLINEAR;
    });
  }

  int32_t getTensorBytesPerComponent(char const* name,
                                     int32_t /*profile*/) const noexcept override {
    return attempt(-1, [&] { return loaded_->tensor(name).item_bytes; });
  }

  bool isShapeInferenceIO(char const* name) const noexcept override {
    return attempt(false, [&] { return loaded_->tensor(name).holds_sizes != 0; });
  }

  int64_t const* getProfileTensorValuesV2(char const* name, int32_t profile,
                                          OptProfileSelector selector) const noexcept override {
    return attempt<int64_t const*>(nullptr, [&] {
      auto const& values = loaded_->profile(profile).values;
      auto const found = values.find(loaded_->tensor(name).name);
      if (found == values.end()) fail("the profile has no values for " + quoted(name));
      return found->second.at(static_cast<size_t>(selector)).data();
    });
  }

  int32_t getBindingIndex(char const* name) const noexcept override {
    auto const found =
        name != nullptr ? std::find(bindings_.begin(), bindings_.end(), name) : bindings_.end();
    return found != bindings_.end() ? static_cast<int32_t>(found - bindings_.begin()) : -1;
  }

  char const* getBindingName(int32_t binding) const noexcept override {
    return has(binding, getNbBindings(), "binding") ? bindings_[binding].c_str() : nullptr;
  }

  char const* tensorOfBinding(int32_t binding) const noexcept override {
    if (!has(binding, getNbBindings(), "binding")) return nullptr;
    return loaded_->tensors[binding % getNbIOTensors()]->name;
  }

 private:
  template <typename Result, typename Action>
  Result attempt(Result otherwise, Action const& action) const noexcept {
    return logged(loaded_->logger, otherwise, action);
  }

  bool has(int32_t index, int32_t count, std::string const& what) const noexcept {
    return attempt(false, [&] {
      if (index >= 0 && index < count) return true;
      fail("there is no " + what + " " + std::to_string(index) + "; the engine has " +
           std::to_string(count));
    });
  }

  Dims64 shape(char const* name) const noexcept override {
    return attempt(kNoDims, [&] { return loaded_->shown(sizesOf(loaded_->tensor(name).shape)); });
  }

  // An input with no profile takes any size, and shows the one that it is tuned for.
  Dims64 profileShape(char const* name, int32_t profile,
                      OptProfileSelector selector) const noexcept override {
    return attempt(kNoDims, [&] {
      GlassRTTensorInfo const& tensor = loaded_->tensor(name);
      if (tensor.is_input == 0) fail(quoted(name) + " is not an input");
      auto const& shapes = loaded_->profile(profile).shapes;
      Range range{sizesOf(tensor.min), sizesOf(tensor.opt), sizesOf(tensor.max)};
      if (std::count(range[2].begin(), range[2].end(), -1) != 0) range[0] = range[2] = range[1];
      if (shapes.contains(name)) range = shapes.at(name);
      return dimsOf(range.at(static_cast<size_t>(selector)));
    });
  }

  std::shared_ptr<Loaded> loaded_;
  std::string file_;
  std::vector<std::string> bindings_;
};

}  // namespace

nvinfer1::ICudaEngine* newEngine(std::shared_ptr<Loaded> loaded, std::string file) {
  return new Engine(std::move(loaded), std::move(file));
}

nvinfer1::IHostMemory* newHostMemory(std::string data) { return new HostMemory(std::move(data)); }

}  // namespace glassrt::nvinfer
