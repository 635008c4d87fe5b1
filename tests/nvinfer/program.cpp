// TensorRT's C++ calls, in scenarios: program SCENARIO MODEL ENGINE. Its log goes to stderr.
#include <NvInferPlugin.h>
#include <NvOnnxParser.h>

#include <fstream>
#include <iostream>
#include <iterator>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>

using namespace nvinfer1;

#define EXPECT(condition) \
  if (!(condition)) throw std::runtime_error("line " + std::to_string(__LINE__) + ": " #condition)

namespace {

class Logger : public ILogger {
  void log(Severity severity, char const* message) override {
    if (severity <= Severity::kWARNING) std::cerr << message << std::endl;
  }
} logger;

std::string modelPath, enginePath;

std::string contents(std::string const& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

bool is(Dims const& dims, std::vector<long> const& sizes) {
  return dims.nbDims >= 0 && std::vector<long>(dims.d, dims.d + dims.nbDims) == sizes;
}

struct Floats {
  explicit Floats(size_t count) {
    std::vector<float> ramp(count);
    for (size_t i = 0; i < count; ++i) ramp[i] = i % 7 / 4.0F;
    EXPECT(cudaMalloc(&address, 4 * count) == cudaSuccess);
    cudaMemcpy(address, ramp.data(), 4 * count, cudaMemcpyHostToDevice);
  }
  ~Floats() { cudaFree(address); }

  void print(char const* name, size_t count) const {
    std::vector<float> values(count);
    EXPECT(cudaMemcpy(values.data(), address, 4 * count, cudaMemcpyDeviceToHost) == cudaSuccess);
    std::cout << name << ':';
    for (float value : values) std::cout << ' ' << value;
    std::cout << std::endl;
  }

  void* address = nullptr;
};

struct Building {
  std::unique_ptr<IBuilder> builder{createInferBuilder(logger)};
  std::unique_ptr<INetworkDefinition> network;
  std::unique_ptr<IBuilderConfig> config;
  std::unique_ptr<nvonnxparser::IParser> parser;

  Building() {
    EXPECT(builder);
    network.reset(
        builder->createNetworkV2(1U << int(NetworkDefinitionCreationFlag::kEXPLICIT_BATCH)));
    config.reset(builder->createBuilderConfig());
    config->setBuilderOptimizationLevel(0);
    parser.reset(nvonnxparser::createParser(*network, logger));
  }

  bool parse() {
    std::string const model = contents(modelPath);
    return parser->parse(model.data(), model.size());
  }

  int addProfile(char const* name, Dims const& min, Dims const& max) {
    IOptimizationProfile* profile = builder->createOptimizationProfile();
    profile->setDimensions(name, OptProfileSelector::kMIN, min);
    profile->setDimensions(name, OptProfileSelector::kOPT, max);
    profile->setDimensions(name, OptProfileSelector::kMAX, max);
    return config->addOptimizationProfile(profile);
  }

  void save() {
    IHostMemory* plan = builder->buildSerializedNetwork(*network, *config);
    EXPECT(plan);
    std::ofstream(enginePath, std::ios::binary)
        .write(static_cast<char*>(plan->data()), plan->size());
    plan->destroy();
  }
};

// The runtime ends before its engine.
std::unique_ptr<ICudaEngine> load() {
  std::string const plan = contents(enginePath);
  std::unique_ptr<IRuntime> runtime(createInferRuntime(logger));
  std::unique_ptr<ICudaEngine> engine(runtime->deserializeCudaEngine(plan.data(), plan.size()));
  EXPECT(engine);
  return engine;
}

// x[n, 4] -> y[n, 4], argmax[n]
void profilesAndBindings() {
  Building building;
  EXPECT(building.parse());
  INetworkDefinition& network = *building.network;
  EXPECT(network.getNbInputs() == 1 && network.getNbOutputs() == 2 && network.getNbLayers() == 2);
  EXPECT(is(network.getInput(0)->getDimensions(), {-1, 4}));
  EXPECT(network.getLayer(0)->getInput(0) == network.getInput(0));
  EXPECT(network.getLayer(0)->getType() == LayerType::kACTIVATION);
  network.getOutput(0)->setName("renamed");
  EXPECT(building.addProfile("x", Dims2(1, 4), Dims2(2, 4)) == 0);
  EXPECT(building.addProfile("x", Dims2(3, 4), Dims2(6, 4)) == 1);
  building.config->setFlag(BuilderFlag::kFP16);
  EXPECT(building.config->getFlag(BuilderFlag::kFP16) &&
         building.config->getFlag(BuilderFlag::kTF32));
  building.save();

  auto engine = load();
  EXPECT(engine->getNbBindings() == 6 && engine->getBindingIndex("renamed [profile 1]") == 4);
  EXPECT(engine->bindingIsInput(3) && !engine->bindingIsInput(4));
  EXPECT(engine->getBindingDataType(2) ==
         (NV_TENSORRT_MAJOR == 8 ? DataType::kINT32 : DataType::kINT64));
  EXPECT(is(engine->getProfileDimensions(3, 1, OptProfileSelector::kMIN), {3, 4}));
  EXPECT(engine->getTensorShape("nothing").nbDims == -1);
  IExecutionContext* context = engine->createExecutionContext();
  engine.reset();
  Floats x(20), y(20), argmax(10);
  void* bindings[] = {nullptr, nullptr, nullptr, x.address, y.address, argmax.address};
  EXPECT(!context->setBindingDimensions(0, Dims2(5, 4)));
  EXPECT(context->setOptimizationProfileAsync(1, nullptr));
  EXPECT(!context->allInputDimensionsSpecified() && is(context->getBindingDimensions(4), {-1, 4}));
  EXPECT(!context->executeV2(bindings));
  EXPECT(context->setBindingDimensions(3, Dims2(5, 4)));
  EXPECT(is(context->getBindingDimensions(5), {5}) && is(context->getTensorStrides("x"), {4, 1}));
  EXPECT(context->executeV2(bindings));
  y.print("y", 20);
  context->destroy();
}

class Allocator : public IOutputAllocator {
 public:
  void* reallocateOutput(char const*, void*, uint64_t size, uint64_t) noexcept override {
    memory.reset(new Floats(size / 4 + 1));
    return memory->address;
  }
  void notifyShape(char const*, Dims const& dims) noexcept override { shape = dims; }

  std::unique_ptr<Floats> memory;
  Dims shape{};
};

// x[12], sizes[2] -> y = x in that shape, and a long output whose size the data decides
void sizesFromData() {
  auto engine = load();
  std::unique_ptr<IExecutionContext> context(engine->createExecutionContext());
  EXPECT(engine->getTensorLocation("sizes") == TensorLocation::kHOST);
  char const* missing = nullptr;
  EXPECT(context->inferShapes(1, &missing) == 1 && missing == std::string("sizes"));
  Floats x(12), y(12);
  int64_t sizes[] = {3, 4};
  Allocator allocator;
  EXPECT(context->setTensorAddress("x", x.address) && context->setTensorAddress("y", y.address));
  EXPECT(context->setInputTensorAddress("sizes", sizes) &&
         context->setOutputAllocator("counted", &allocator));
  EXPECT(is(context->getTensorShape("y"), {3, 4}) && is(context->getTensorShape("counted"), {-1}));
  sizes[0] = 6, sizes[1] = 2;
  EXPECT(context->enqueueV3(nullptr) && is(context->getTensorShape("y"), {6, 2}));
  EXPECT(is(context->getTensorShape("counted"), {allocator.shape.d[0]}));
  y.print("y", 12);
  allocator.memory->print("counted", allocator.shape.d[0]);
}

// x[24] -> y[48], through the plugins at the model's path. Its very first run is captured.
void capture() {
  EXPECT(getPluginRegistry()->loadLibrary(modelPath.c_str()));
  auto engine = load();
  std::unique_ptr<IExecutionContext> context(engine->createExecutionContext());
  Floats x(24), y(48);
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t ready = nullptr;
  EXPECT(context->setTensorAddress("x", x.address) && context->setTensorAddress("y", y.address));
  EXPECT(!cudaStreamCreate(&stream) &&
         !cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  EXPECT(context->enqueueV3(stream) && !cudaStreamEndCapture(stream, &graph));
  EXPECT(!cudaGraphInstantiate(&ready, graph, 0) && !cudaGraphLaunch(ready, stream));
  EXPECT(!cudaStreamSynchronize(stream));
  y.print("y", 48);
}

// x[4] and indices[4] -> y[4]. The floats of a ramp are far too large as indices.
void fault() {
  auto engine = load();
  std::unique_ptr<IExecutionContext> context(engine->createExecutionContext());
  Floats x(4), indices(4), y(4);
  void* bindings[] = {x.address, indices.address, y.address};
  EXPECT(!context->executeV2(bindings));
  for (int run = 0; run < 2; ++run)
    EXPECT(context->enqueueV3(nullptr) && !cudaStreamSynchronize(nullptr));
}

// x[3] -> y[3], with an implicit batch of up to 4
void implicitBatch() {
  auto engine = load();
  std::unique_ptr<IExecutionContext> context(engine->createExecutionContext());
  EXPECT(engine->getMaxBatchSize() == 4 && is(engine->getBindingDimensions(0), {3}));
  Floats x(6), y(6);
  void* bindings[] = {x.address, y.address};
  EXPECT(!context->execute(5, bindings) && context->execute(2, bindings));
  y.print("y", 6);
}

void failures() {
  std::unique_ptr<IRuntime> runtime(createInferRuntime(logger));
  EXPECT(!runtime->deserializeCudaEngine("no engine", 9));
  EXPECT(!getPluginRegistry()->loadLibrary("/missing.so"));
  Building building;
  EXPECT(!building.parser->parseFromFile("missing; $(model).onnx", 0));
  building.parser->clearErrors();
  EXPECT(!building.parse() && building.parser->getNbErrors() == 1);
  nvonnxparser::IParserError const* error = building.parser->getError(0);
  EXPECT(error->code() == nvonnxparser::ErrorCode::kUNSUPPORTED_NODE);
  EXPECT(error->nodeOperator() == std::string("Mystery") && !building.parser->getError(1));
  EXPECT(building.addProfile("x", Dims2(3, 4), Dims2(2, 4)) == -1);
  EXPECT(!building.builder->buildSerializedNetwork(*building.network, *building.config));
  Building other;
  EXPECT(!building.builder->buildSerializedNetwork(*other.network, *building.config));
}

// Its batches are on the host, so that it needs no GPU.
class Calibrator : public IInt8MinMaxCalibrator {
  int32_t getBatchSize() const noexcept override { return 1; }
  bool getBatch(void* bindings[], char const* names[], int32_t count) noexcept override {
    batch_.assign(16 * 64, 63.5F * ++given_);
    bindings[0] = batch_.data();
    return count == 1 && names[0] == std::string("x") && given_ <= 2;
  }
  void const* readCalibrationCache(size_t&) noexcept override { return nullptr; }
  void writeCalibrationCache(void const* cache, size_t length) noexcept override {
    std::cout << std::string(static_cast<char const*>(cache), length) << std::flush;
  }

  std::vector<float> batch_;
  int given_ = 0;
};

void calibration() {
  Building building;
  Calibrator calibrator;
  EXPECT(building.parse());
  building.config->setFlag(BuilderFlag::kINT8);
  building.config->setInt8Calibrator(&calibrator);
  std::unique_ptr<ITimingCache> timings(building.config->createTimingCache(nullptr, 0));
  EXPECT(building.config->setTimingCache(*timings, false));
  building.save();
  EXPECT(std::unique_ptr<IHostMemory>(timings->serialize())->size() > 0);
}

void onlyBuild() {
  Building building;
  EXPECT(building.parse());
  building.save();
}

}  // namespace

int main(int, char** argv) {
  std::map<std::string, void (*)()> const scenarios{{"profiles", profilesAndBindings},
                                                    {"sizes", sizesFromData},
                                                    {"failures", failures},
                                                    {"calibration", calibration},
                                                    {"build", onlyBuild},
                                                    {"capture", capture},
                                                    {"fault", fault},
                                                    {"implicit", implicitBatch}};
  modelPath = argv[2];
  enginePath = argv[3];
  try {
    scenarios.at(argv[1])();
  } catch (std::exception const& error) {
    std::cerr << "FAILED at " << error.what() << std::endl;
    return 1;
  }
  return 0;
}
