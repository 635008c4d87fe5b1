// Plugins of each of TensorRT's interfaces. With g++, their kernels are loops on the mock driver.
#include <NvInferPlugin.h>

#include <chrono>
#include <cstring>
#include <string>
#include <vector>

#include "plugin.h"

using namespace nvinfer1;

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define ON_GPU __device__
using Half = __half;

template <typename Body>
__global__ void kernel(int64_t count, Body body) {
  int64_t const i = blockIdx.x * int64_t{128} + threadIdx.x;
  if (i < count) body(i);
}

template <typename Body>
int launch(int64_t count, cudaStream_t stream, Body body) {
  kernel<<<(count + 127) / 128, 128, 0, stream>>>(count, body);
  return cudaGetLastError();
}

__device__ double seconds() {
  unsigned long long nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds * 1e-9;
}
#else
#define ON_GPU
using Half = _Float16;

// The work is never freed, since a graph may run it again.
template <typename Body>
int launch(int64_t count, cudaStream_t stream, Body body) {
  auto* work = new std::pair<int64_t, Body>(count, body);
  auto const run = [](void* data) {
    auto* own = static_cast<decltype(work)>(data);
    for (int64_t i = 0; i < own->first; ++i) own->second(i);
  };
  return cudaLaunchHostFunc(stream, run, work);
}

static double seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}
#endif

namespace {

int64_t volume(Dims const& dims) {
  int64_t count = 1;
  for (int axis = 0; axis < dims.nbDims; ++axis) count *= dims.d[axis];
  return count;
}

template <typename T>
std::vector<T> field(PluginFieldCollection const* all, std::string name, PluginFieldType type) {
  for (int i = 0; i < all->nbFields; ++i) {
    if (all->fields[i].name != name) continue;
    ASSERT(all->fields[i].type == type);
    auto const* data = static_cast<T const*>(all->fields[i].data);
    return {data, data + all->fields[i].length};
  }
  return {T()};
}

// What all V2 plugins here share. Their state is a list of floats.
template <typename Interface, typename Self>
class V2 : public Interface {
 public:
  std::vector<float> state;

  char const* getPluginType() const noexcept override { return Self::name(); }
  char const* getPluginVersion() const noexcept override { return "1"; }
  int getNbOutputs() const override { return 1; }
  DataType getOutputDataType(int, DataType const* types, int) const override { return types[0]; }
  int initialize() override { return 0; }
  void terminate() override {}
  size_t getSerializationSize() const override { return state.size() * sizeof(float); }
  void serialize(void* buffer) const override {
    std::memcpy(buffer, state.data(), getSerializationSize());
  }
  void destroy() override { delete this; }
  Interface* clone() const override { return new Self(static_cast<Self const&>(*this)); }
  void setPluginNamespace(char const*) override {}
  char const* getPluginNamespace() const override { return ""; }
};

template <typename Plugin>
class V2Creator : public plugin::BaseCreator {
  char const* getPluginName() const override { return Plugin::name(); }
  char const* getPluginVersion() const override { return "1"; }
  PluginFieldCollection const* getFieldNames() override { return &names_; }

  IPluginV2* createPlugin(char const*, PluginFieldCollection const* fields) override {
    auto* made = new Plugin;
    made->state = Plugin::stateFrom(fields);
    return made;
  }

  IPluginV2* deserializePlugin(char const*, void const* data, size_t bytes) override {
    auto* made = new Plugin;
    made->state.resize(bytes / sizeof(float));
    std::memcpy(made->state.data(), data, bytes);
    return made;
  }

  std::vector<PluginField> fields_ = Plugin::fields();
  PluginFieldCollection names_{static_cast<int>(fields_.size()), fields_.data()};
};

// y = repeat(x + offset, times, last axis), through its workspace. It can be given a flaw.
class Stretch : public V2<IPluginV2DynamicExt, Stretch> {
 public:
  enum Flaw { kNone, kHangsInHalf, kReadsPastEnd, kAbortsInHalf, kSkipsLast };
  static char const* name() { return "Stretch"; }

  static std::vector<PluginField> fields() {
    return {{"times", nullptr, PluginFieldType::kINT32, 1},
            {"offset", nullptr, PluginFieldType::kFLOAT32, 1},
            {"flaw", nullptr, PluginFieldType::kCHAR, 1}};
  }

  static std::vector<float> stateFrom(PluginFieldCollection const* all) {
    auto const letters = field<char>(all, "flaw", PluginFieldType::kCHAR);
    std::string const text(letters.begin(), letters.end());
    int const flaw = text == "hang"    ? 1
                     : text == "read"  ? 2
                     : text == "abort" ? 3
                     : text == "skip"  ? 4
                                       : 0;
    return {static_cast<float>(field<int>(all, "times", PluginFieldType::kINT32)[0]),
            field<float>(all, "offset", PluginFieldType::kFLOAT32)[0], static_cast<float>(flaw)};
  }

  DimsExprs getOutputDimensions(int, DimsExprs const* inputs, int count,
                                IExprBuilder& builder) override {
    ASSERT(count == 1);
    DimsExprs shape = inputs[0];
    auto& last = shape.d[shape.nbDims - 1];
    last = builder.operation(DimensionOperation::kPROD, *last,
                             *builder.constant(static_cast<int>(state[0])));
    return shape;
  }

  bool supportsFormatCombination(int at, PluginTensorDesc const* all, int, int) override {
    return all[at].format == TensorFormat::kLINEAR && all[at].type == all[0].type &&
           (all[0].type == DataType::kFLOAT || all[0].type == DataType::kHALF);
  }

  // Like many, it takes its sizes from here, and does not serialize them.
  void configurePlugin(DynamicPluginTensorDesc const* in, int, DynamicPluginTensorDesc const*,
                       int) override {
    count_ = volume(in[0].desc.dims);
    isHalf_ = in[0].desc.type == DataType::kHALF;
    ASSERT(!(isHalf_ && state[2] == kAbortsInHalf));
  }

  size_t getWorkspaceSize(PluginTensorDesc const* in, int, PluginTensorDesc const*,
                          int) const override {
    return volume(in[0].dims) * sizeof(float);
  }

  int enqueue(PluginTensorDesc const*, PluginTensorDesc const*, void const* const* in,
              void* const* out, void* workspace, cudaStream_t stream) override {
    auto* sums = static_cast<float*>(workspace);
    return isHalf_
               ? run(static_cast<Half const*>(in[0]), static_cast<Half*>(out[0]), sums, stream)
               : run(static_cast<float const*>(in[0]), static_cast<float*>(out[0]), sums, stream);
  }

  template <typename T>
  int run(T const* x, T* y, float* sums, cudaStream_t stream) {
    int const times = static_cast<int>(state[0]);
    float const offset = state[1];
    int const beyond = state[2] == kReadsPastEnd ? 64 : 0;
    double const wait = isHalf_ && state[2] == kHangsInHalf ? 40 : 0;
    launch(count_, stream, [=] ON_GPU(int64_t i) {
      for (double const start = seconds(); i == 0 && seconds() - start < wait;) {
      }
      sums[i] = static_cast<float>(x[i + beyond]) + offset;
    });
    return launch(count_ * times - (state[2] == kSkipsLast), stream,
                  [=] ON_GPU(int64_t i) { y[i] = static_cast<T>(sums[i / times]); });
  }

 private:
  int64_t count_ = 0;
  bool isHalf_ = false;
};

// y = x * scales[channel], in either layout. Its state ends with the pixels and the layout.
class ScaleChannels : public V2<IPluginV2IOExt, ScaleChannels> {
 public:
  static char const* name() { return "ScaleChannels"; }
  static std::vector<PluginField> fields() {
    return {{"scales", nullptr, PluginFieldType::kFLOAT32, 1}};
  }

  static std::vector<float> stateFrom(PluginFieldCollection const* all) {
    auto state = field<float>(all, "scales", PluginFieldType::kFLOAT32);
    state.resize(state.size() + 2);
    return state;
  }

  Dims getOutputDimensions(int, Dims const* inputs, int) override {
    ASSERT(inputs[0].d[0] == channels());
    return inputs[0];
  }

  bool supportsFormatCombination(int at, PluginTensorDesc const* all, int, int) const override {
    return all[at].type == DataType::kFLOAT && all[at].format == all[0].format &&
           (all[0].format == TensorFormat::kLINEAR || all[0].format == TensorFormat::kHWC);
  }

  void configurePlugin(PluginTensorDesc const* in, int, PluginTensorDesc const*, int) override {
    state[channels()] = static_cast<float>(volume(in[0].dims) / channels());
    state.back() = in[0].format == TensorFormat::kHWC;
  }

  int initialize() override {
    if (int const error = cudaMalloc(&scales_, getSerializationSize())) return error;
    return cudaMemcpy(scales_, state.data(), getSerializationSize(), cudaMemcpyHostToDevice);
  }

  void terminate() override { cudaFree(scales_); }
  size_t getWorkspaceSize(int) const override { return 0; }

  int enqueue(int batch, void const* const* in, void* const* out, void*,
              cudaStream_t stream) override {
    auto const* x = static_cast<float const*>(in[0]);
    auto const* scales = static_cast<float const*>(scales_);
    auto* y = static_cast<float*>(out[0]);
    int const count = channels(), pixels = static_cast<int>(state[count]);
    int const stride = state.back() != 0 ? 1 : pixels;
    return launch(int64_t{batch} * count * pixels, stream,
                  [=] ON_GPU(int64_t i) { y[i] = x[i] * scales[i / stride % count]; });
  }

 private:
  int channels() const { return static_cast<int>(state.size()) - 2; }
  void* scales_ = nullptr;
};

// What all V3 plugins here share. Their state is one float, and their first input is a vector.
template <typename Self>
class V3 : public IPluginV3,
           public IPluginV3OneCore,
           public IPluginV3OneBuildV2,
           public IPluginV3OneRuntime {
 public:
  float value = 0;

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }

  IPluginV3* clone() noexcept override { return new Self(static_cast<Self&>(*this)); }
  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }
  char const* getPluginName() const noexcept override { return Self::name(); }
  char const* getPluginVersion() const noexcept override { return "1"; }
  char const* getPluginNamespace() const noexcept override { return ""; }
  int getNbOutputs() const noexcept override { return 1; }

  int getOutputDataTypes(DataType* types, int count, DataType const*, int) const noexcept override {
    for (int i = 0; i < count; ++i) types[i] = i == 0 ? DataType::kFLOAT : DataType::kINT32;
    return 0;
  }

  bool supportsFormatCombination(int at, DynamicPluginTensorDesc const* all, int,
                                 int) noexcept override {
    return all[at].desc.type == (at < 2 ? DataType::kFLOAT : DataType::kINT32);
  }

  int configurePlugin(DynamicPluginTensorDesc const*, int, DynamicPluginTensorDesc const*,
                      int) noexcept override {
    return 0;
  }

  int onShapeChange(PluginTensorDesc const* in, int inputs, PluginTensorDesc const*,
                    int) noexcept override {
    count = in[0].dims.d[0];
    return inputs != 1;
  }

  PluginFieldCollection const* getFieldsToSerialize() noexcept override {
    field_ = {"value", &value, PluginFieldType::kFLOAT32, 1};
    saved_ = {1, &field_};
    return &saved_;
  }

 protected:
  int64_t count = 0;

 private:
  PluginField field_;
  PluginFieldCollection saved_{};
};

template <typename Plugin>
class V3Creator : public IPluginCreatorV3One {
  char const* getPluginName() const noexcept override { return Plugin::name(); }
  char const* getPluginVersion() const noexcept override { return "1"; }
  char const* getPluginNamespace() const noexcept override { return ""; }
  PluginFieldCollection const* getFieldNames() noexcept override { return &names_; }

  IPluginV3* createPlugin(char const*, PluginFieldCollection const* all,
                          TensorRTPhase) noexcept override {
    auto* made = new Plugin;
    made->value = field<float>(all, "value", PluginFieldType::kFLOAT32)[0];
    return made;
  }

  PluginField field_{"value", nullptr, PluginFieldType::kFLOAT32, 1};
  PluginFieldCollection names_{1, &field_};
};

// y = x[x > value], and its length. It has two tactics, and refuses to run with neither.
class KeepAbove : public V3<KeepAbove> {
 public:
  static char const* name() { return "KeepAbove"; }
  int getNbOutputs() const noexcept override { return 2; }
  int getNbTactics() noexcept override { return 2; }

  int getValidTactics(int* tactics, int) noexcept override {
    tactics[0] = 3;
    tactics[1] = 7;
    return 0;
  }

  int setTactic(int tactic) noexcept override {
    hasTactic_ = tactic == 3 || tactic == 7;
    return 0;
  }

  int getOutputShapes(DimsExprs const* in, int, DimsExprs const*, int, DimsExprs* out, int,
                      IExprBuilder& builder) noexcept override {
    out[0] = {1, {builder.declareSizeTensor(1, *builder.constant(1), *in[0].d[0])}};
    out[1].nbDims = 0;
    return 0;
  }

  int enqueue(PluginTensorDesc const*, PluginTensorDesc const*, void const* const* in,
              void* const* out, void*, cudaStream_t stream) noexcept override {
    auto const* x = static_cast<float const*>(in[0]);
    auto* y = static_cast<float*>(out[0]);
    auto* kept = static_cast<int*>(out[1]);
    int64_t const all = count;
    float const limit = value;
    if (!hasTactic_) return 5;
    return launch(1, stream, [=] ON_GPU(int64_t) {
      *kept = 0;
      for (int64_t i = 0; i < all; ++i) {
        if (x[i] > limit) y[(*kept)++] = x[i];
      }
    });
  }

 private:
  bool hasTactic_ = false;
};

// Pads x with `value`, to the length that its shape input has.
class PadTo : public V3<PadTo> {
 public:
  static char const* name() { return "PadTo"; }

  int getOutputShapes(DimsExprs const* in, int, DimsExprs const* sizes, int count, DimsExprs* out,
                      int, IExprBuilder& builder) noexcept override {
    if (count != 1) return 1;
    out[0] = {1, {builder.operation(DimensionOperation::kMAX, *in[0].d[0], *sizes[0].d[0])}};
    return 0;
  }

  int enqueue(PluginTensorDesc const*, PluginTensorDesc const* descs, void const* const* in,
              void* const* out, void*, cudaStream_t stream) noexcept override {
    auto const* x = static_cast<float const*>(in[0]);
    auto* y = static_cast<float*>(out[0]);
    int64_t const given = count;
    float const fill = value;
    return launch(descs[0].dims.d[0], stream,
                  [=] ON_GPU(int64_t i) { y[i] = i < given ? x[i] : fill; });
  }
};

// x[0] += value * its number of runs, in place.
class CountRuns : public V3<CountRuns> {
 public:
  static char const* name() { return "CountRuns"; }
  int getAliasedInput(int) noexcept override { return 0; }

  int getOutputShapes(DimsExprs const* in, int, DimsExprs const*, int, DimsExprs* out, int,
                      IExprBuilder&) noexcept override {
    out[0] = in[0];
    return 0;
  }

  int enqueue(PluginTensorDesc const*, PluginTensorDesc const*, void const* const* in, void* const*,
              void*, cudaStream_t stream) noexcept override {
    auto* x = static_cast<float*>(const_cast<void*>(in[0]));
    float const added = value * static_cast<float>(++runs_);
    return launch(1, stream, [=] ON_GPU(int64_t) { x[0] += added; });
  }

 private:
  int runs_ = 0;
};

using StretchCreator = V2Creator<Stretch>;
using ScaleChannelsCreator = V2Creator<ScaleChannels>;
using KeepAboveCreator = V3Creator<KeepAbove>;
using CountRunsCreator = V3Creator<CountRuns>;

}  // namespace

REGISTER_TENSORRT_PLUGIN(StretchCreator);
REGISTER_TENSORRT_PLUGIN(ScaleChannelsCreator);
REGISTER_TENSORRT_PLUGIN(KeepAboveCreator);
REGISTER_TENSORRT_PLUGIN(CountRunsCreator);

// The other way to offer a creator.
extern "C" TENSORRTAPI IPluginCreatorInterface* const* getCreators(int32_t& count) {
  static V3Creator<PadTo> creator;
  static IPluginCreatorInterface* const all[] = {&creator};
  count = 1;
  return all;
}
