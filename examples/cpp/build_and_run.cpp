// Builds an engine from an ONNX model, saves it, loads it and runs it, in TensorRT's own style.
// Nothing here is particular to GlassRT. docs/cpp.md shows how to compile it.
//
//   build_and_run MODEL.onnx ENGINE [--fp16] [PLUGIN.so...]
//
// The model has float inputs and outputs. Each dynamic size may be 1 to 8, and is 3 in the run.
#include <NvInfer.h>
#include <NvOnnxParser.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <iterator>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

using namespace nvinfer1;

namespace {

class Logger : public ILogger {
  void log(Severity severity, char const* message) noexcept override {
    if (severity <= Severity::kWARNING) std::cerr << message << '\n';
  }
} logger;

// The logger has been told the cause.
void check(bool succeeded, std::string const& what) {
  if (!succeeded) throw std::runtime_error(what + " failed");
}

template <typename T>
std::unique_ptr<T> owned(T* object, std::string const& what) {
  check(object != nullptr, what);
  return std::unique_ptr<T>(object);
}

Dims withDynamicSizes(Dims dims, int size) {
  std::replace(dims.d, dims.d + dims.nbDims, -1, size);
  return dims;
}

size_t volume(Dims const& dims) {
  size_t count = 1;
  for (int axis = 0; axis < dims.nbDims; ++axis) count *= dims.d[axis];
  return count;
}

void build(char const* modelPath, char const* enginePath, bool fp16) {
  auto builder = owned(createInferBuilder(logger), "creating a builder");
  auto network = owned(builder->createNetworkV2(0), "creating a network");
  auto parser = owned(nvonnxparser::createParser(*network, logger), "creating a parser");
  check(parser->parseFromFile(modelPath, static_cast<int>(ILogger::Severity::kWARNING)), "parsing");

  auto config = owned(builder->createBuilderConfig(), "creating a config");
  if (fp16) config->setFlag(BuilderFlag::kFP16);
  IOptimizationProfile* profile = builder->createOptimizationProfile();
  for (int i = 0; i < network->getNbInputs(); ++i) {
    char const* name = network->getInput(i)->getName();
    Dims const dims = network->getInput(i)->getDimensions();
    profile->setDimensions(name, OptProfileSelector::kMIN, withDynamicSizes(dims, 1));
    profile->setDimensions(name, OptProfileSelector::kOPT, withDynamicSizes(dims, 4));
    profile->setDimensions(name, OptProfileSelector::kMAX, withDynamicSizes(dims, 8));
  }
  config->addOptimizationProfile(profile);

  auto plan = owned(builder->buildSerializedNetwork(*network, *config), "building");
  std::ofstream file(enginePath, std::ios::binary);
  file.write(static_cast<char const*>(plan->data()), static_cast<std::streamsize>(plan->size()));
  check(file.flush().good(), "saving");
}

struct Buffer {
  char const* name;
  std::vector<float> host;
  std::unique_ptr<void, cudaError_t (*)(void*)> device;

  size_t bytes() const { return host.size() * sizeof(float); }
};

Buffer bind(IExecutionContext& context, char const* name, size_t count) {
  check(context.getEngine().getTensorDataType(name) == DataType::kFLOAT, "finding floats");
  void* address = nullptr;
  check(cudaMalloc(&address, count * sizeof(float)) == cudaSuccess, "allocating");
  check(context.setTensorAddress(name, address), "setting an address");
  return {name, std::vector<float>(count), {address, cudaFree}};
}

void run(char const* enginePath) {
  std::ifstream file(enginePath, std::ios::binary);
  std::vector<char> const plan(std::istreambuf_iterator<char>(file), {});
  auto runtime = owned(createInferRuntime(logger), "creating a runtime");
  auto engine = owned(runtime->deserializeCudaEngine(plan.data(), plan.size()), "loading");
  auto context = owned(engine->createExecutionContext(), "creating a context");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream) == cudaSuccess, "creating a stream");

  // The inputs come first, so all their shapes are set before an output's is needed.
  std::vector<Buffer> inputs, outputs;
  for (int i = 0; i < engine->getNbIOTensors(); ++i) {
    char const* name = engine->getIOTensorName(i);
    if (engine->getTensorIOMode(name) == TensorIOMode::kINPUT) {
      Dims const dims = withDynamicSizes(engine->getTensorShape(name), 3);
      check(context->setInputShape(name, dims), "setting a shape");
      inputs.push_back(bind(*context, name, volume(dims)));
    } else {
      outputs.push_back(bind(*context, name, context->getMaxOutputSize(name) / sizeof(float)));
    }
  }

  for (Buffer& x : inputs) {
    for (size_t i = 0; i < x.host.size(); ++i) x.host[i] = static_cast<float>(i % 7) / 4;
    cudaMemcpyAsync(x.device.get(), x.host.data(), x.bytes(), cudaMemcpyHostToDevice, stream);
  }
  check(context->enqueueV3(stream), "running");
  for (Buffer& y : outputs) {
    cudaMemcpyAsync(y.host.data(), y.device.get(), y.bytes(), cudaMemcpyDeviceToHost, stream);
  }
  check(cudaStreamSynchronize(stream) == cudaSuccess, "waiting");

  for (Buffer const& y : outputs) {
    std::cout << y.name << ':';
    size_t const shown = std::min<size_t>(volume(context->getTensorShape(y.name)), 32);
    for (size_t i = 0; i < shown; ++i) std::cout << ' ' << y.host[i];
    std::cout << std::endl;
  }
  cudaStreamDestroy(stream);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: build_and_run MODEL.onnx ENGINE [--fp16] [PLUGIN.so...]\n";
    return 2;
  }
  try {
    bool fp16 = false;
    for (int i = 3; i < argc; ++i) {
      if (argv[i] == std::string("--fp16")) {
        fp16 = true;
      } else {
        check(getPluginRegistry()->loadLibrary(argv[i]) != nullptr, "loading a plugin");
      }
    }
    build(argv[1], argv[2], fp16);
    run(argv[2]);
  } catch (std::exception const& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  return 0;
}
