// ICudaEngine over libglassrt.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <optional>

#include "NvInferRuntime.h"
#include "glassrt/glassrt.h"
#include "nvinfer/support/failures.h"
#include "nvinfer/support/value.h"

namespace glassrt::nvinfer {

using nvinfer1::Dims64;
using Range = std::array<Sizes, 3>;  // by OptProfileSelector
constexpr Dims64 kNoDims{-1, {}};

void check(GlassRTStatus status);
Dims64 dimsOf(Sizes const& sizes);
Sizes sizesOf(Dims64 const& dims);
Sizes sizesOf(GlassRTShape const& shape);

// What an engine shares with its contexts, which may outlive it.
struct Loaded {
  struct Profile {
    std::map<std::string, Range> shapes, values;
  };

  Loaded(void const* data, size_t bytes, nvinfer1::ILogger& logger, int32_t release);
  int32_t indexOf(char const* name) const;
  GlassRTTensorInfo const& tensor(char const* name) const { return *tensors[indexOf(name)]; }
  Profile const& profile(int32_t index) const;
  // With no batch, if that is implicit.
  Dims64 shown(Sizes sizes) const;

  nvinfer1::ILogger& logger;
  std::unique_ptr<GlassRTEngine, void (*)(GlassRTEngine*)> engine{nullptr, glassrt_engine_destroy};
  std::vector<GlassRTTensorInfo const*> tensors;
  std::string name = "Unnamed Network 0";
  std::vector<Profile> profiles;
  std::map<std::string, nvinfer1::TensorFormat> formats;
  std::optional<int32_t> implicitBatch;  // the largest
  // A program for release 8 that never asks for a type gives INT64 tensors half their room.
  std::atomic<bool> mayMistakeInt64 = false;

 private:
  void readMetadata(int32_t release);
};

// It keeps the `file`, if it is given that.
nvinfer1::ICudaEngine* newEngine(std::shared_ptr<Loaded> loaded, std::string file = {});
nvinfer1::IExecutionContext* newContext(std::shared_ptr<Loaded> loaded);
nvinfer1::IHostMemory* newHostMemory(std::string data);

}  // namespace glassrt::nvinfer
