// Builders, their configs and their profiles.
#include <deque>

#include "nvinfer/building/network.h"
#include "nvinfer/runtime/engine.h"

namespace glassrt::nvinfer {
namespace {

using nvinfer1::IHostMemory;
using nvinfer1::IOptimizationProfile;
using nvinfer1::ITimingCache;
using nvinfer1::OptProfileSelector;

// A client sets a range point by point, so the other side hears of it only when it is used.
class Profile final : public IOptimizationProfile {
 public:
  explicit Profile(Remote const& builder) : builder_(builder.session, builder.number) {}

  bool setShapeValues(char const* name, OptProfileSelector selector, int32_t const* values,
                      int32_t count) noexcept override {
    return set(values_, name, selector, [&] { return Sizes(values, values + count); });
  }

  bool setShapeValuesV2(char const* name, OptProfileSelector selector, int64_t const* values,
                        int32_t count) noexcept override {
    return set(values_, name, selector, [&] { return Sizes(values, values + count); });
  }

  bool isValid() const noexcept override { return valueOr(sent().call("__bool__"), false); }

  // A point that was never set has no sizes, which the other side refuses.
  Remote sent() const {
    Remote made(builder_.session, builder_.call("create_optimization_profile"));
    for (auto const& [name, x] : shapes_) made.call("set_shape", list(name, x[0], x[1], x[2]));
    for (auto const& [name, x] : values_)
      made.call("set_shape_input", list(name, x[0], x[1], x[2]));
    return made;
  }

 private:
  using Ranges = std::map<std::string, Range>;

  template <typename Make>
  bool set(Ranges& ranges, char const* name, OptProfileSelector selector, Make const& sizes) {
    return logged(builder_.session->logger(), false, [&] {
      if (name == nullptr) fail("a profile's input needs a name");
      ranges[name].at(static_cast<size_t>(selector)) = sizes();
      return true;
    });
  }

  bool setShape(char const* name, OptProfileSelector selector,
                Dims64 const& dims) noexcept override {
    return set(shapes_, name, selector, [&] { return sizesOf(dims); });
  }

  Dims64 shape(char const* name, OptProfileSelector selector) const noexcept override {
    return logged(builder_.session->logger(), kNoDims, [&] {
      if (name == nullptr || !shapes_.contains(name)) return kNoDims;
      return dimsOf(shapes_.at(name).at(static_cast<size_t>(selector)));
    });
  }

  Remote builder_;
  Ranges shapes_, values_;
};

class TimingCache final : public ITimingCache, public Remote {
 public:
  using Remote::Remote;

  IHostMemory* serialize() const noexcept override {
    Value const data = call("serialize");
    return data.isNothing() ? nullptr : newHostMemory(data.bytes());
  }

  bool combine(ITimingCache const& other, bool /*ignoreMismatch*/) noexcept override {
    return valueOr(
        call("combine", list(static_cast<TimingCache const&>(other).in(session).reference())),
        false);
  }

  // A cache may go from one builder to another, which then has a copy.
  Remote in(std::shared_ptr<Session> const& other) const {
    if (other == session) return {session, number};
    return {other, logged(other->logger(), Value(), [&] {
              return other->request(list("timing cache", list("bytes", call("serialize"))));
            })};
  }
};

class Config final : public nvinfer1::IBuilderConfig, public Remote {
 public:
  using Remote::Remote;

  uint32_t getFlags() const noexcept override { return valueOr(get("flags"), 0U); }
  void setFlags(uint32_t flags) noexcept override { set("flags", flags); }

  int32_t addOptimizationProfile(IOptimizationProfile const* profile) noexcept override {
    return valueOr(callWith("add_optimization_profile", profile), -1);
  }
  int32_t getNbOptimizationProfiles() const noexcept override {
    return valueOr(get("num_optimization_profiles"), 0);
  }

  void setInt8Calibrator(nvinfer1::IInt8Calibrator* calibrator) noexcept override {
    calibrator_ = calibrator;
    set("int8_calibrator", calibrator != nullptr ? list("calibrator") : Value());
  }
  nvinfer1::IInt8Calibrator* getInt8Calibrator() const noexcept override { return calibrator_; }
  bool setCalibrationProfile(IOptimizationProfile const* profile) noexcept override {
    return valueOr(callWith("set_calibration_profile", profile), false);
  }

  void setBuilderOptimizationLevel(int32_t level) noexcept override {
    set("builder_optimization_level", level);
  }
  void setProfilingVerbosity(nvinfer1::ProfilingVerbosity verbosity) noexcept override {
    set("profiling_verbosity", member("ProfilingVerbosity", verbosity));
  }
  void setDefaultDeviceType(nvinfer1::DeviceType type) noexcept override {
    set("default_device_type", member("DeviceType", type));
  }
  uint32_t getTacticSources() const noexcept override {
    return valueOr(call("get_tactic_sources"), 0U);
  }
  bool setTacticSources(uint32_t sources) noexcept override {
    return valueOr(call("set_tactic_sources", list(sources)), false);
  }

  ITimingCache* createTimingCache(void const* data, size_t size) const noexcept override {
    std::string const bytes =
        data != nullptr ? std::string(static_cast<char const*>(data), size) : "";
    return made<TimingCache>(*this, call("create_timing_cache", list(list("bytes", bytes))));
  }
  bool setTimingCache(ITimingCache const& cache, bool /*ignoreMismatch*/) noexcept override {
    Remote const own = static_cast<TimingCache const&>(cache).in(session);
    cache_ = std::make_unique<TimingCache>(session, own.number);
    return valueOr(call("set_timing_cache", list(own.reference())), false);
  }
  ITimingCache const* getTimingCache() const noexcept override { return cache_.get(); }

 private:
  Value callWith(char const* method, IOptimizationProfile const* profile) const {
    return logged(session->logger(), Value(), [&] {
      if (profile == nullptr) fail("the profile is a null pointer");
      Remote const sent = static_cast<Profile const*>(profile)->sent();
      requireOurs(sent);
      return call(method, list(sent.reference()));
    });
  }

  nvinfer1::IInt8Calibrator* calibrator_ = nullptr;
  std::unique_ptr<TimingCache> cache_;
};

class Builder final : public nvinfer1::IBuilder, Remote {
 public:
  Builder(std::shared_ptr<Session> const& session, int32_t release)
      : Remote(session, session->request(list("builder", release))), release_(release) {}

  nvinfer1::INetworkDefinition* createNetworkV2(uint32_t flags) noexcept override {
    return made<Network>(*this, call("create_network", list(flags)));
  }
  nvinfer1::IBuilderConfig* createBuilderConfig() noexcept override {
    return made<Config>(*this, call("create_builder_config"));
  }
  IOptimizationProfile* createOptimizationProfile() noexcept override {
    return &profiles_.emplace_back(static_cast<Remote const&>(*this));
  }
  nvinfer1::ILogger* getLogger() const noexcept override { return &session->logger(); }

  IHostMemory* buildSerializedNetwork(nvinfer1::INetworkDefinition& network,
                                      nvinfer1::IBuilderConfig& config) noexcept override {
    return logged<IHostMemory*>(session->logger(), nullptr, [&] {
      Value const file = build(network, config);
      return file.isNothing() ? nullptr : newHostMemory(file.bytes());
    });
  }

  nvinfer1::ICudaEngine* buildEngineWithConfig(nvinfer1::INetworkDefinition& network,
                                               nvinfer1::IBuilderConfig& config) noexcept override {
    return logged<nvinfer1::ICudaEngine*>(
        session->logger(), nullptr, [&]() -> nvinfer1::ICudaEngine* {
          Value const file = build(network, config);
          if (file.isNothing()) return nullptr;
          std::string const& data = file.bytes();
          return newEngine(
              std::make_shared<Loaded>(data.data(), data.size(), session->logger(), release_),
              data);
        });
  }

 private:
  Value build(nvinfer1::INetworkDefinition& network, nvinfer1::IBuilderConfig& config) const {
    Remote const& what = static_cast<Network&>(network);
    Remote const& how = static_cast<Config&>(config);
    requireOurs(what);
    requireOurs(how);
    session->catchUp();
    return session->request(
        list("call", number, "build_serialized_network", list(what.reference(), how.reference())),
        config.getInt8Calibrator());
  }

  int32_t release_;
  std::deque<Profile> profiles_;
};

}  // namespace
}  // namespace glassrt::nvinfer

nvinfer1::IBuilder* glassrt_tensorrt_builder(nvinfer1::ILogger* logger, int32_t release) noexcept {
  using namespace glassrt::nvinfer;
  return logged<nvinfer1::IBuilder*>(*logger, nullptr, [&] {
    return std::make_unique<Builder>(std::make_shared<Session>(*logger), release).release();
  });
}
