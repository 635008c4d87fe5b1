// The host's time for enqueueV3, as a median, at the typical shapes of an engine.
//
//   nvcc -O2 benchmarks/enqueue_v3.cpp $(glassrt config --cflags --libs) -o enqueue_v3
//   ./enqueue_v3 model.engine
#include <NvInferRuntime.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <iostream>
#include <iterator>
#include <memory>
#include <vector>

using namespace nvinfer1;

class Logger : public ILogger {
  void log(Severity, char const* message) override { std::cerr << message << '\n'; }
};

int main(int, char** arguments) {
  Logger logger;
  std::ifstream file(arguments[1], std::ios::binary);
  std::vector<char> const plan(std::istreambuf_iterator<char>(file), {});
  std::unique_ptr<IRuntime> runtime(createInferRuntime(logger));
  std::unique_ptr<ICudaEngine> engine(runtime->deserializeCudaEngine(plan.data(), plan.size()));
  if (!engine) return 1;
  std::unique_ptr<IExecutionContext> context(engine->createExecutionContext());
  for (int i = 0; i < engine->getNbIOTensors(); ++i) {
    char const* name = engine->getIOTensorName(i);
    if (engine->getTensorIOMode(name) == TensorIOMode::kINPUT) {
      context->setInputShape(name, engine->getProfileShape(name, 0, OptProfileSelector::kOPT));
    }
    Dims const dims = context->getTensorShape(name);
    size_t bytes = engine->getTensorBytesPerComponent(name);
    for (int axis = 0; axis < dims.nbDims; ++axis) bytes *= dims.d[axis];
    std::vector<char> const zeros(bytes);
    void* address = nullptr;
    cudaMalloc(&address, bytes);
    cudaMemcpy(address, zeros.data(), bytes, cudaMemcpyHostToDevice);
    context->setTensorAddress(name, address);
  }

  // In short bursts, so that a full queue never holds the host up.
  cudaStream_t stream = nullptr;
  cudaStreamCreate(&stream);
  std::vector<double> times;
  for (int run = 0; run < 480; ++run) {
    auto const start = std::chrono::steady_clock::now();
    if (!context->enqueueV3(stream)) return 1;
    std::chrono::duration<double, std::micro> const time = std::chrono::steady_clock::now() - start;
    times.push_back(time.count());
    if (run % 8 == 7) cudaStreamSynchronize(stream);
  }
  std::sort(times.begin(), times.end());
  std::cout << "{\"enqueue_v3_us\": " << times[times.size() / 2] << "}" << std::endl;
  return 0;
}
