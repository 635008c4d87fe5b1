// IRuntime, and what it reads from an engine's file.
#include <algorithm>

#include "nvinfer/plugins/instance.h"
#include "nvinfer/plugins/registry.h"
#include "nvinfer/runtime/engine.h"
#include "support/json.h"

namespace glassrt::nvinfer {
namespace {

constexpr int64_t kChunkBytes = 16 << 20;

std::map<std::string, Range> rangesIn(Json const& stored) {
  std::map<std::string, Range> ranges;
  for (std::string const& name : stored.keys()) {
    for (size_t point = 0; point < 3; ++point) {
      Sizes& sizes = ranges[name][point];
      for (Json const& size : stored[name].at(point).list()) sizes.push_back(size.integer());
    }
  }
  return ranges;
}

class Runtime final : public nvinfer1::IRuntime {
 public:
  Runtime(nvinfer1::ILogger& logger, int32_t release) : inUse_(logger), release_(release) {}

  nvinfer1::ICudaEngine* deserializeCudaEngine(void const* data, size_t size,
                                               void const* /*unused*/) noexcept override {
    return logged<nvinfer1::ICudaEngine*>(inUse_.logger, nullptr, [&] {
      return newEngine(std::make_shared<Loaded>(data, size, inUse_.logger, release_));
    });
  }

  nvinfer1::ICudaEngine* deserializeCudaEngine(nvinfer1::IStreamReader& reader) noexcept override {
    return logged<nvinfer1::ICudaEngine*>(inUse_.logger, nullptr, [&] {
      std::string data;
      std::string chunk(kChunkBytes, 0);
      for (int64_t count = 0; (count = reader.read(chunk.data(), kChunkBytes)) > 0;) {
        data.append(chunk, 0, count);
      }
      return deserializeCudaEngine(data.data(), data.size(), nullptr);
    });
  }

  nvinfer1::ILogger* getLogger() const noexcept override { return &inUse_.logger; }

 private:
  LoggerInUse inUse_;
  int32_t release_;
};

}  // namespace

void check(GlassRTStatus status) {
  if (status != GLASSRT_OK) fail(glassrt_last_error());
}

Dims64 dimsOf(Sizes const& sizes) {
  if (sizes.size() > Dims64::MAX_DIMS) fail("Dims cannot hold more than 8 axes");
  Dims64 dims{static_cast<int32_t>(sizes.size()), {}};
  std::copy(sizes.begin(), sizes.end(), dims.d);
  return dims;
}

Sizes sizesOf(Dims64 const& dims) {
  if (dims.nbDims < 0 || dims.nbDims > Dims64::MAX_DIMS) {
    fail("Dims cannot have " + std::to_string(dims.nbDims) + " axes");
  }
  return {dims.d, dims.d + dims.nbDims};
}

Sizes sizesOf(GlassRTShape const& shape) { return {shape.dims, shape.dims + shape.rank}; }

Loaded::Loaded(void const* data, size_t bytes, nvinfer1::ILogger& logger, int32_t release)
    : logger(logger) {
  std::vector<std::string> const paths = Registry::instance().librariesWithOurAbi();
  std::vector<char const*> libraries(paths.size());
  std::transform(paths.begin(), paths.end(), libraries.begin(), [](auto& x) { return x.c_str(); });
  GlassRTPluginHost const host = pluginHost();
  GlassRTLoadOptions options{};
  options.plugin_library_count = static_cast<int32_t>(libraries.size());
  options.plugin_libraries = libraries.data();
  options.plugin_host_count = 1;
  options.plugin_hosts = &host;
  GlassRTEngine* made = nullptr;
  check(glassrt_engine_from_memory(data, bytes, &options, &made));
  engine.reset(made);
  if (char const* notice = glassrt_engine_notice(made)) logger.log(Severity::kWARNING, notice);
  if (glassrt_engine_state_count(made) != 0) {
    fail(
        "the engine was built with state, which TensorRT's interface has no calls for; use "
        "glassrt/glassrt.h, or build it without");
  }
  for (int32_t i = 0; i < glassrt_engine_tensor_count(made); ++i) {
    tensors.push_back(glassrt_engine_tensor(made, i));
  }
  readMetadata(release);
}

// glassrt/trt/builder.py writes it. An engine from `glassrt build` has none, and one profile.
void Loaded::readMetadata(int32_t release) {
  Json const manifest = Json::parse(glassrt_engine_manifest(engine.get()));
  auto const member = [](Json const* object, char const* key) {
    return object != nullptr && object->kind() == Json::Kind::object ? object->find(key) : nullptr;
  };
  Json const* stored = member(member(&manifest, "metadata"), "tensorrt");
  if (Json const* found = member(stored, "name")) name = found->string();
  if (Json const* found = member(stored, "max_batch_size")) implicitBatch = found->integer();
  if (Json const* found = member(stored, "profiles")) {
    for (Json const& x : found->list())
      profiles.push_back({rangesIn(x["shapes"]), rangesIn(x["values"])});
  }
  profiles.resize(std::max<size_t>(profiles.size(), 1));
  using Format = nvinfer1::TensorFormat;
  std::map<std::string, Format> const padded{
      {"HWC8", Format::kHWC8}, {"HWC16", Format::kHWC16}, {"DHWC8", Format::kDHWC8}};
  for (GlassRTTensorInfo const* x : tensors) {
    mayMistakeInt64 = mayMistakeInt64 || (release == 8 && x->dtype == GLASSRT_INT64);
    if (std::is_sorted(x->order, x->order + x->shape.rank)) continue;
    formats[x->name] = x->shape.rank == 5 ? Format::kDHWC : Format::kHWC;
    Json const* asked = member(member(stored, "formats"), x->name);
    if (asked != nullptr && padded.contains(asked->string()))
      formats[x->name] = padded.at(asked->string());
  }
}

int32_t Loaded::indexOf(char const* name) const {
  int32_t const index = name != nullptr ? glassrt_engine_find_tensor(engine.get(), name) : -1;
  if (index >= 0) return index;
  std::string names;
  for (GlassRTTensorInfo const* x : tensors) names += (names.empty() ? "" : ", ") + quoted(x->name);
  fail("there is no tensor " + quoted(name) + "; the engine has " + names);
}

Loaded::Profile const& Loaded::profile(int32_t index) const {
  if (index < 0 || static_cast<size_t>(index) >= profiles.size()) {
    fail("there is no profile " + std::to_string(index) + "; the engine has " +
         std::to_string(profiles.size()));
  }
  return profiles[index];
}

Dims64 Loaded::shown(Sizes sizes) const {
  if (implicitBatch && !sizes.empty()) sizes.erase(sizes.begin());
  return dimsOf(sizes);
}

}  // namespace glassrt::nvinfer

nvinfer1::IRuntime* glassrt_tensorrt_runtime(nvinfer1::ILogger* logger, int32_t release) noexcept {
  return new (std::nothrow) glassrt::nvinfer::Runtime(*logger, release);
}
