// IExecutionContext over libglassrt.
#include <algorithm>
#include <functional>
#include <utility>

#include "nvinfer/runtime/engine.h"
#include "nvinfer/support/driver.h"

namespace glassrt::nvinfer {
namespace {

using nvinfer1::glassrt_detail::OutputAllocator;
constexpr uint64_t kAlignment = 512;
constexpr char const* kEarlierRun = "the outputs of a run that was queued earlier";

std::string listed(Sizes const& sizes) {
  std::string items;
  for (int64_t const size : sizes) items += (items.empty() ? "" : ", ") + std::to_string(size);
  return "[" + items + "]";
}

bool isWithin(Sizes const& given, Range const& range) {
  return std::ranges::equal(range[0], given, std::less_equal()) &&
         std::ranges::equal(given, range[2], std::less_equal());
}

struct Slot {
  int32_t index = 0;
  GlassRTTensorInfo const* info = nullptr;
  void* address = nullptr;
  OutputAllocator* allocator = nullptr;
  std::optional<Sizes> shape;  // of an input
  bool hasOwnValues = false;   // from setInputShapeBinding

  bool holdsSizes() const { return info->holds_sizes != 0; }
  bool isCounted() const { return info->data_decides_shape != 0; }
  bool lacksShape() const { return info->is_input != 0 && !shape; }
  bool lacksValues() const { return holdsSizes() && address == nullptr && !hasOwnValues; }
};

class Context final : public nvinfer1::IExecutionContext {
 public:
  explicit Context(std::shared_ptr<Loaded> loaded)
      : loaded_(std::move(loaded)),
        engine_(newEngine(loaded_)),
        canRunOutOfRoom_(glassrt_engine_can_run_out_of_room(loaded_->engine.get()) != 0) {
    check(glassrt_context_create(loaded_->engine.get(), GLASSRT_REPORT_EARLIER_FAULTS, &context_));
    for (GlassRTTensorInfo const* info : loaded_->tensors) {
      Slot& slot = slots_.emplace_back();
      slot.index = static_cast<int32_t>(slots_.size()) - 1;
      slot.info = info;
    }
    forgetShapes();
  }

  // A fault of the last run would otherwise go unreported.
  ~Context() override {
    if (isUnwaited_ && glassrt_context_wait(context_) == GLASSRT_ERROR_INPUT) {
      std::string const line = kEarlierRun + std::string(" are wrong: ") + glassrt_last_error();
      loaded_->logger.log(Severity::kERROR, line.c_str());
    }
    glassrt_context_destroy(context_);
  }

  nvinfer1::ICudaEngine const& getEngine() const noexcept override { return *engine_; }
  int32_t getOptimizationProfile() const noexcept override { return profile_; }

  bool setOptimizationProfile(int32_t profile) noexcept override {
    return succeeds([&] {
      loaded_->profile(profile);
      if (std::exchange(profile_, profile) != profile) forgetShapes();
    });
  }

  int64_t getMaxOutputSize(char const* name) const noexcept override {
    return logged<int64_t>(loaded_->logger, -1, [&] {
      passValues();
      return bytesOf(output(name));
    });
  }

  int32_t inferShapes(int32_t nbMaxNames, char const** names) noexcept override {
    return logged(loaded_->logger, -1, [&] {
      int32_t count = 0;
      for (Slot const& slot : slots_) {
        if (!slot.lacksShape() && !slot.lacksValues()) continue;
        if (count < nbMaxNames) names[count] = slot.info->name;
        ++count;
      }
      if (count == 0) shapeOf(slots_.back());  // which checks the inputs against each other
      return count;
    });
  }

  bool allInputDimensionsSpecified() const noexcept override {
    return std::ranges::none_of(slots_, &Slot::lacksShape);
  }
  bool allInputShapesSpecified() const noexcept override {
    return std::ranges::none_of(slots_, &Slot::lacksValues);
  }

  bool setTensorAddress(char const* name, void* data) noexcept override {
    return succeeds([&] { setAddress(slots_[loaded_->indexOf(name)], data); });
  }

  void const* getTensorAddress(char const* name) const noexcept override {
    return logged<void*>(loaded_->logger, nullptr,
                         [&] { return slots_[loaded_->indexOf(name)].address; });
  }

  bool setOutputAllocator(char const* name, OutputAllocator* allocator) noexcept override {
    return succeeds([&] { slots_[output(name).index].allocator = allocator; });
  }

  bool setInputConsumedEvent(cudaEvent_t event) noexcept override {
    consumed_ = event;
    return true;
  }

  bool setInputShapeBinding(int32_t binding, int32_t const* values) noexcept override {
    return succeeds([&] {
      Slot& slot = slots_[loaded_->indexOf(engine_->tensorOfBinding(binding))];
      if (!slot.holdsSizes() || !slot.shape)
        fail(quoted(slot.info->name) + " is not a shape input");
      Sizes const wide(values, values + bytesOf(slot) / slot.info->item_bytes);
      setValues(slot,
                slot.info->dtype == GLASSRT_INT64 ? static_cast<void const*>(wide.data()) : values);
      slot.hasOwnValues = true;
    });
  }

  bool enqueueV3(cudaStream_t stream) noexcept override {
    return succeeds([&] { run(stream, false); });
  }

  bool enqueueV2(void* const* bindings, cudaStream_t stream,
                 cudaEvent_t* inputConsumed) noexcept override {
    consumed_ = inputConsumed != nullptr ? *inputConsumed : nullptr;
    return succeeds([&] { take(bindings); }) && enqueueV3(stream);
  }

  bool executeV2(void* const* bindings) noexcept override {
    return succeeds([&] {
      take(bindings);
      run(nullptr, true);
    });
  }

  void setProfiler(nvinfer1::IProfiler* profiler) noexcept override {
    if (profiler == nullptr) return;
    loaded_->logger.log(Severity::kWARNING,
                        "setProfiler has no effect: use `glassrt exec --dumpProfile`");
  }

 private:
  template <typename Action>
  bool succeeds(Action const& action) const noexcept {
    return logged(loaded_->logger, false, [&] {
      action();
      return true;
    });
  }

  bool setShape(char const* name, Dims64 const& dims) noexcept override {
    return succeeds([&] { reshape(slots_[loaded_->indexOf(name)], sizesOf(dims)); });
  }

  bool setBatch(int32_t batchSize) noexcept override {
    return !loaded_->implicitBatch || succeeds([&] {
      for (Slot& slot : slots_) {
        Sizes sizes = sizesOf(slot.info->shape);
        sizes.at(0) = batchSize;
        if (slot.info->is_input != 0) reshape(slot, sizes);
      }
    });
  }

  Dims64 shape(char const* name) const noexcept override {
    return logged(loaded_->logger, kNoDims,
                  [&] { return loaded_->shown(shapeOf(slots_[loaded_->indexOf(name)])); });
  }

  Dims64 strides(char const* name) const noexcept override {
    return logged(loaded_->logger, kNoDims, [&] {
      Slot const& slot = slots_[loaded_->indexOf(name)];
      Sizes sizes = shapeOf(slot);
      int64_t stride = 1;
      for (size_t place = sizes.size(); place-- > 0;) {
        stride *= std::exchange(sizes[slot.info->order[place]], stride);
      }
      return loaded_->shown(sizes);
    });
  }

  OutputAllocator* outputAllocator(char const* name) const noexcept override {
    return logged<OutputAllocator*>(loaded_->logger, nullptr,
                                    [&] { return output(name).allocator; });
  }

  Slot const& output(char const* name) const {
    Slot const& slot = slots_[loaded_->indexOf(name)];
    if (slot.info->is_input != 0) fail(quoted(name) + " is not an output");
    return slot;
  }

  void forgetShapes() {
    hasRun_ = false;
    for (Slot& slot : slots_) {
      Sizes const declared = sizesOf(slot.info->shape);
      bool const isFixed = slot.info->is_input != 0 && std::ranges::count(declared, -1) == 0;
      slot.shape = isFixed ? std::optional(declared) : std::nullopt;
    }
  }

  void requireWithin(std::map<std::string, Range> const& ranges, Slot const& slot,
                     Sizes const& given, char const* what) const {
    auto const found = ranges.find(slot.info->name);
    if (found == ranges.end() || isWithin(given, found->second)) return;
    fail(quoted(slot.info->name) + " cannot have " + what + " " + listed(given) + ": profile " +
         std::to_string(profile_) + " takes " + listed(found->second[0]) + " to " +
         listed(found->second[2]));
  }

  void reshape(Slot& slot, Sizes const& sizes) {
    if (slot.shape == sizes) return;
    requireWithin(loaded_->profiles[profile_].shapes, slot, sizes, "shape");
    GlassRTShape shape{static_cast<int32_t>(sizes.size()), {}};
    std::ranges::copy(sizes, shape.dims);
    check(glassrt_context_set_shape(context_, slot.index, &shape));
    slot.shape = sizes;
    hasRun_ = false;
  }

  // A size that the data decides is -1 until a run, which this then waits for.
  Sizes shapeOf(Slot const& slot) const {
    if (slot.shape) return *slot.shape;
    if (!allInputDimensionsSpecified() || !allInputShapesSpecified())
      return sizesOf(slot.info->shape);
    GlassRTShape shape{};
    if (slot.isCounted() && hasRun_) {
      check(glassrt_context_result_shape(context_, slot.index, &shape));
    } else {
      passValues();
      check(glassrt_context_shape(context_, slot.index, &shape));
    }
    return sizesOf(shape);
  }

  int64_t bytesOf(Slot const& slot) const {
    int64_t bytes = 0;
    if (slot.holdsSizes() && slot.shape) {  // libglassrt would want the values first
      bytes = slot.info->item_bytes;
      for (int64_t const size : *slot.shape) bytes *= size;
    } else {
      check(glassrt_context_bytes(context_, slot.index, &bytes));
    }
    return bytes;
  }

  void setAddress(Slot& slot, void* address) {
    if (slot.address == address) return;
    if (!slot.holdsSizes()) check(glassrt_context_set_address(context_, slot.index, address));
    slot.address = address;
  }

  void setValues(Slot const& slot, void const* data) const {
    auto const count = bytesOf(slot) / slot.info->item_bytes;
    Sizes values;
    if (slot.info->dtype == GLASSRT_INT64)
      values.assign(static_cast<int64_t const*>(data), static_cast<int64_t const*>(data) + count);
    if (slot.info->dtype == GLASSRT_INT32)
      values.assign(static_cast<int32_t const*>(data), static_cast<int32_t const*>(data) + count);
    if (!values.empty())
      requireWithin(loaded_->profiles[profile_].values, slot, values, "the values");
    check(glassrt_context_set_values(context_, slot.index, data));
  }

  // Shape inputs are read anew each time. They belong on the host, but may be on the GPU.
  void passValues(std::optional<cudaStream_t> stream = {}) const {
    for (Slot const& slot : slots_) {
      if (!slot.holdsSizes() || !slot.shape || slot.address == nullptr || slot.hasOwnValues)
        continue;
      if (stream && driver::isGpuMemory(slot.address)) driver::wait(*stream);
      setValues(slot, driver::read(slot.address, bytesOf(slot)).data());
    }
  }

  void take(void* const* bindings) {
    if (bindings == nullptr) fail("the bindings are a null pointer");
    if (loaded_->mayMistakeInt64) {
      fail(
          "the engine has INT64 tensors, which release 8 would have made INT32. Size their "
          "buffers by getBindingDataType, or build the engine with release 8's headers");
    }
    for (Slot& slot : slots_) setAddress(slot, bindings[profile_ * slots_.size() + slot.index]);
  }

  void run(cudaStream_t stream, bool waits) {
    for (Slot const& slot : slots_) {
      if (slot.lacksShape()) fail("the shape of " + quoted(slot.info->name) + " has not been set");
    }
    passValues(stream);
    // As in TensorRT, the host waits where it has to learn a size that the data decides.
    waits |= canRunOutOfRoom_ || std::ranges::any_of(slots_, [](Slot const& slot) {
               return slot.allocator != nullptr && slot.isCounted();
             });
    waits = waits && !driver::isCapturing(stream);
    do {
      allocateOutputs(stream);
      launch(stream);
    } while (waits && !finish());
    for (Slot const& slot : slots_) {
      if (slot.allocator == nullptr) continue;
      hasRun_ = hasRun_ && (waits || !slot.isCounted());  // a capture has no result to wait for
      slot.allocator->notifyShape64(slot.info->name, loaded_->shown(shapeOf(slot)));
    }
    if (consumed_ != nullptr) driver::record(consumed_, stream);
  }

  void allocateOutputs(cudaStream_t stream) {
    for (Slot& slot : slots_) {
      if (slot.allocator == nullptr) continue;
      uint64_t const bytes = std::max<int64_t>(1, bytesOf(slot));
      void* memory = slot.allocator->reallocateOutputAsync(slot.info->name, slot.address, bytes,
                                                           kAlignment, stream);
      if (memory == nullptr)
        fail("the output allocator gave no memory for " + quoted(slot.info->name));
      setAddress(slot, memory);
    }
  }

  // libglassrt refuses once if an earlier run had a fault. That does not count against this one.
  void launch(cudaStream_t stream) {
    if (glassrt_context_enqueue(context_, stream) != GLASSRT_OK) {
      std::string const cause = glassrt_last_error();
      if (!cause.starts_with(kEarlierRun)) fail(cause);
      loaded_->logger.log(Severity::kERROR, cause.c_str());
      check(glassrt_context_enqueue(context_, stream));
    }
    hasRun_ = isUnwaited_ = true;
  }

  // False if the run lacked room, which it has now.
  bool finish() {
    Sizes before;
    for (Slot const& slot : slots_) before.push_back(slot.isCounted() ? bytesOf(slot) : 0);
    isUnwaited_ = false;
    GlassRTStatus const status = glassrt_context_wait(context_);
    if (status != GLASSRT_ERROR_ROOM) {
      check(status);
      return true;
    }
    hasRun_ = false;
    std::string outgrown;
    for (Slot& slot : slots_) {
      if (!slot.isCounted() || slot.allocator != nullptr || bytesOf(slot) == before[slot.index])
        continue;
      setAddress(slot, nullptr);  // the next run would write past its end
      outgrown += " " + quoted(slot.info->name);
    }
    if (outgrown.empty()) return false;
    fail("the data needs more room for" + outgrown +
         ": set the address to a buffer of getMaxOutputSize bytes and run again, or set an output "
         "allocator");
  }

  std::shared_ptr<Loaded> loaded_;
  std::unique_ptr<nvinfer1::ICudaEngine> engine_;  // its own, since the client's may end first
  bool canRunOutOfRoom_;
  GlassRTContext* context_ = nullptr;
  std::vector<Slot> slots_;
  int32_t profile_ = 0;
  cudaEvent_t consumed_ = nullptr;
  bool hasRun_ = false;  // with these shapes
  bool isUnwaited_ = false;
};

}  // namespace

nvinfer1::IExecutionContext* newContext(std::shared_ptr<Loaded> loaded) {
  return new Context(std::move(loaded));
}

}  // namespace glassrt::nvinfer
