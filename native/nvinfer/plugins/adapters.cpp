// An Adapter for each of TensorRT's plugin interfaces. It is compiled once for each release.
#include <algorithm>

#include "nvinfer/plugins/descriptors.h"
#include "nvinfer/support/driver.h"

namespace glassrt::nvinfer::GLASSRT_RELEASE_NAMESPACE {
namespace {

using namespace nvinfer1;

PluginVersion kindOf(IPluginV2 const& plugin) {
  return static_cast<PluginVersion>(plugin.getTensorRTVersion() >> 24);
}

class V2 : public Adapter {
 public:
  V2(IPluginV2* plugin, std::unique_ptr<Fields> fields)
      : fields_(std::move(fields)),
        plugin_(plugin),
        ext_(kindOf(*plugin) != PluginVersion::kV2 ? static_cast<IPluginV2Ext*>(plugin) : nullptr) {
  }

  ~V2() override {
    if (isAttached_) ext_->detachFromContext();
    if (isInitialized_) plugin_->terminate();
    plugin_->destroy();
  }

  int32_t outputCount() override { return plugin_->getNbOutputs(); }

  Types outputTypes(Types const& inputs) override {
    Types types(outputCount(), inputs.empty() ? DataType::kFLOAT : inputs[0]);
    for (int32_t i = 0; ext_ != nullptr && i < outputCount(); ++i) {
      types[i] = ext_->getOutputDataType(i, inputs.data(), static_cast<int32_t>(inputs.size()));
    }
    return types;
  }

  Value saved(Tensors const& tensors, int32_t /*tactic*/) override {
    configure(tensors);
    if (driver::hasGpu()) initialize();
    reshape(tensors.at(&Tensor::opt));
    std::string data(plugin_->getSerializationSize(), 0);
    plugin_->serialize(data.data());
    return data;
  }

  // Each context deserializes a plugin of its own, so none depends on what `clone` copies.
  void attach(Resources const& resources, int32_t /*tactic*/) override {
    initialize();
    if (ext_ != nullptr)
      ext_->attachToContext(resources.cudnn, resources.cublas, resources.allocator);
    isAttached_ = ext_ != nullptr;
  }

 protected:
  virtual void configure(Tensors const& tensors) = 0;

  void initialize() {
    check(plugin_->initialize(), "initialize");
    isInitialized_ = true;
  }

  std::unique_ptr<Fields> fields_;
  IPluginV2* plugin_;
  IPluginV2Ext* ext_;  // the same, if it is one
  bool isInitialized_ = false, isAttached_ = false;
};

class Dynamic final : public V2 {
 public:
  using V2::V2;

  Shapes outputShapes(Shapes const& inputs, Shapes const& /*shapeInputs*/,
                      IExprBuilder& builder) override {
    Shapes shapes(outputCount());
    for (int32_t i = 0; i < outputCount(); ++i) {
      shapes[i] = own()->getOutputDimensions(i, inputs.data(), static_cast<int32_t>(inputs.size()),
                                             builder);
    }
    return shapes;
  }

  bool supports(Tensors const& tensors, int32_t position) override {
    return own()->supportsFormatCombination(position, descsOf(tensors).data(), tensors.inputCount,
                                            tensors.outputCount());
  }

  size_t workspaceBytes(Tensors const& tensors) override {
    auto const descs = descsOf(tensors.at(&Tensor::max));
    return own()->getWorkspaceSize(descs.data(), tensors.inputCount,
                                   descs.data() + tensors.inputCount, tensors.outputCount());
  }

  void reshape(Tensors const& tensors) override {
    configure(tensors);
    descs_ = descsOf(tensors);
    inputCount_ = tensors.inputCount;
  }

  void enqueue(void const* const* inputs, void* const* outputs, void* workspace,
               cudaStream_t stream) override {
    PluginTensorDesc const* descs = descs_.data();
    check(own()->enqueue(descs, descs + inputCount_, inputs, outputs, workspace, stream),
          "enqueue");
  }

 private:
  IPluginV2DynamicExt* own() { return static_cast<IPluginV2DynamicExt*>(plugin_); }

  void configure(Tensors const& tensors) override {
    auto const ranges = rangesOf(tensors);
    own()->configurePlugin(ranges.data(), tensors.inputCount, ranges.data() + tensors.inputCount,
                           tensors.outputCount());
  }

  std::vector<PluginTensorDesc> descs_;
  int32_t inputCount_ = 0;
};

// IPluginV2IOExt and the two before it. They are configured only while building.
class Batched final : public V2 {
 public:
  using V2::V2;

  bool isBatched() override { return true; }

  Shapes outputShapes(Shapes const& inputs, Shapes const& /*shapeInputs*/,
                      IExprBuilder& builder) override {
    if (inputs.empty()) fail("it needs an input to take its batch from");
    std::vector<Dims> items(inputs.size());
    std::transform(inputs.begin(), inputs.end(), items.begin(), itemOf);
    Shapes shapes(outputCount());
    for (int32_t i = 0; i < outputCount(); ++i) {
      Dims const item =
          plugin_->getOutputDimensions(i, items.data(), static_cast<int32_t>(items.size()));
      if (item.nbDims < 0 || item.nbDims >= Dims::MAX_DIMS) fail("its output has no valid rank");
      shapes[i] = {item.nbDims + 1, {inputs[0].d[0]}};
      for (int32_t axis = 0; axis < item.nbDims; ++axis) {
        shapes[i].d[axis + 1] = builder.constant(item.d[axis]);
      }
    }
    return shapes;
  }

  bool supports(Tensors const& tensors, int32_t position) override {
    if (IPluginV2IOExt* own = ioExt()) {
      return own->supportsFormatCombination(position, descsOf(tensors, 1).data(),
                                            tensors.inputCount, tensors.outputCount());
    }
    // The older two have one type and one format for all their floats.
    Tensor const& tensor = tensors.all[position];
    Tensor const& first = tensors.all[0];
    if (ext_ != nullptr && tensor.type == DataType::kINT32)
      return tensor.format == TensorFormat::kLINEAR;
    return tensor.type == first.type && tensor.format == first.format &&
           plugin_->supportsFormat(tensor.type, tensor.format);
  }

  size_t workspaceBytes(Tensors const& tensors) override {
    return plugin_->getWorkspaceSize(batchOf(tensors.all[0].max));
  }

  void reshape(Tensors const& tensors) override { batch_ = batchOf(tensors.all[0].dims); }

  void enqueue(void const* const* inputs, void* const* outputs, void* workspace,
               cudaStream_t stream) override {
    check(plugin_->enqueue(batch_, inputs, outputs, workspace, stream), "enqueue");
  }

 private:
  IPluginV2IOExt* ioExt() {
    bool const isOne = kindOf(*plugin_) == PluginVersion::kV2_IOEXT;
    return isOne ? static_cast<IPluginV2IOExt*>(plugin_) : nullptr;
  }

  static int32_t batchOf(Sizes const& sizes) {
    if (sizes.empty() || sizes[0] > INT32_MAX) fail("its batch does not fit an int");
    return static_cast<int32_t>(sizes[0]);
  }

  static Dims itemOf(DimsExprs const& shape) {
    if (shape.nbDims == 0)
      fail("its interface takes the first axis for a batch, and a scalar has none");
    Dims item{};
    for (int32_t axis = 1; axis < shape.nbDims; ++axis) {
      if (!shape.d[axis]->isConstant()) {
        fail("its interface lets only the first axis vary, and axis " + std::to_string(axis) +
             " of an input does. Build with a fixed size there, or use IPluginV2DynamicExt");
      }
      item.d[item.nbDims++] = shape.d[axis]->getConstantValue();
    }
    return item;
  }

  void configure(Tensors const& tensors) override {
    int32_t const inputs = tensors.inputCount;
    int32_t const outputs = tensors.outputCount();
    auto const descs = descsOf(tensors, 1);
    if (IPluginV2IOExt* own = ioExt()) {
      return own->configurePlugin(descs.data(), inputs, descs.data() + inputs, outputs);
    }
    std::vector<Dims> dims;
    Types types;
    for (PluginTensorDesc const& desc : descs) {
      dims.push_back(desc.dims);
      types.push_back(desc.type);
    }
    int32_t const batch = batchOf(tensors.all[0].max);
    if (ext_ == nullptr) {
      return plugin_->configureWithFormat(dims.data(), inputs, dims.data() + inputs, outputs,
                                          types[0], descs[0].format, batch);
    }
    auto const notBroadcast = std::make_unique<bool[]>(descs.size());
    ext_->configurePlugin(dims.data(), inputs, dims.data() + inputs, outputs, types.data(),
                          types.data() + inputs, notBroadcast.get(), notBroadcast.get(),
                          descs[0].format, batch);
  }

  int32_t batch_ = 0;
};

class V3 final : public Adapter, IPluginResourceContext {
 public:
  V3(IPluginV3* plugin, std::unique_ptr<Fields> fields)
      : fields_(std::move(fields)), original_(plugin), plugin_(plugin) {}

  int32_t outputCount() override { return build()->getNbOutputs(); }

  Types outputTypes(Types const& inputs) override {
    Types types(outputCount());
    check(build()->getOutputDataTypes(types.data(), outputCount(), inputs.data(),
                                      static_cast<int32_t>(inputs.size())),
          "getOutputDataTypes");
    return types;
  }

  Shapes outputShapes(Shapes const& inputs, Shapes const& shapeInputs,
                      IExprBuilder& builder) override {
    Shapes shapes(outputCount());
    check(build()->getOutputShapes(inputs.data(), static_cast<int32_t>(inputs.size()),
                                   shapeInputs.data(), static_cast<int32_t>(shapeInputs.size()),
                                   shapes.data(), outputCount(), builder),
          "getOutputShapes");
    return shapes;
  }

  int32_t aliasedInput(int32_t output) override {
    if (build()->getInterfaceInfo().major < 2) return -1;
    return static_cast<IPluginV3OneBuildV2*>(build())->getAliasedInput(output);
  }

  bool supports(Tensors const& tensors, int32_t position) override {
    return build()->supportsFormatCombination(position, rangesOf(tensors).data(),
                                              tensors.inputCount, tensors.outputCount());
  }

  Sizes tactics(Tensors const& tensors) override {
    // A format that it cannot be configured for is dropped later, with the cause.
    if (withSplit(build(), &IPluginV3OneBuild::configurePlugin, rangesOf(tensors), tensors) != 0) {
      return {};
    }
    std::vector<int32_t> all(std::max(0, build()->getNbTactics()));
    if (all.empty()) return {};
    check(build()->getValidTactics(all.data(), static_cast<int32_t>(all.size())),
          "getValidTactics");
    return {all.begin(), all.end()};
  }

  Value saved(Tensors const& tensors, int32_t tactic) override {
    check(withSplit(build(), &IPluginV3OneBuild::configurePlugin, rangesOf(tensors), tensors),
          "configurePlugin");
    check(runtime()->setTactic(tactic), "setTactic");
    if (driver::hasGpu()) reshape(tensors.at(&Tensor::opt));
    PluginFieldCollection const* fields = runtime()->getFieldsToSerialize();
    return fields != nullptr ? Fields::copied(*fields) : list();
  }

  size_t workspaceBytes(Tensors const& tensors) override {
    return withSplit(build(), &IPluginV3OneBuild::getWorkspaceSize,
                     rangesOf(tensors.at(&Tensor::max)), tensors);
  }

  void attach(Resources const& resources, int32_t tactic) override {
    allocator_ = resources.allocator;
    IPluginV3* attached = runtime()->attachToContext(this);
    if (attached == nullptr) fail("its attachToContext gave no plugin");
    if (attached != plugin_) clone_.reset(attached);
    plugin_ = attached;
    check(runtime()->setTactic(tactic), "setTactic");
  }

  void reshape(Tensors const& tensors) override {
    descs_ = descsOf(tensors);
    inputCount_ = tensors.inputCount;
    check(withSplit(runtime(), &IPluginV3OneRuntime::onShapeChange, descs_, tensors),
          "onShapeChange");
  }

  bool watchesAddresses() const override { return true; }

  void enqueue(void const* const* inputs, void* const* outputs, void* workspace,
               cudaStream_t stream) override {
    PluginTensorDesc const* descs = descs_.data();
    check(runtime()->enqueue(descs, descs + inputCount_, inputs, outputs, workspace, stream),
          "enqueue");
  }

 private:
  IGpuAllocator* getGpuAllocator() const override { return allocator_; }
  IErrorRecorder* getErrorRecorder() const override { return nullptr; }

  IPluginV3OneBuild* build() {
    IPluginCapability* found = plugin_->getCapabilityInterface(PluginCapabilityType::kBUILD);
    if (found == nullptr)
      fail("it has no build capability, which sizes beyond its profile need too");
    return static_cast<IPluginV3OneBuild*>(found);
  }

  IPluginV3OneRuntime* runtime() {
    IPluginCapability* found = plugin_->getCapabilityInterface(PluginCapabilityType::kRUNTIME);
    if (found == nullptr) fail("it has no runtime capability");
    return static_cast<IPluginV3OneRuntime*>(found);
  }

  std::unique_ptr<Fields> fields_;
  std::unique_ptr<IPluginV3> original_, clone_;
  IPluginV3* plugin_;  // the later of those
  IGpuAllocator* allocator_ = nullptr;
  std::vector<PluginTensorDesc> descs_;
  int32_t inputCount_ = 0;
};

}  // namespace

std::unique_ptr<Adapter> adapterFor(Creator const& creator, std::string const& node,
                                    Value const& source, TensorRTPhase phase) {
  auto fields = std::make_unique<Fields>(source);
  if (creator.isV3) {
    if (fields->isSerialized()) fail("an IPluginV3 cannot be made from another plugin's bytes");
    auto* own = static_cast<IPluginCreatorV3One*>(creator.object);
    IPluginV3* plugin = own->createPlugin(node.c_str(), fields->collection(), phase);
    if (plugin == nullptr) fail("its createPlugin gave no plugin");
    return std::make_unique<V3>(plugin, std::move(fields));
  }
  auto* own = static_cast<IPluginCreator*>(creator.object);
  IPluginV2* plugin = nullptr;
  if (fields->isSerialized()) {
    std::string const& data = fields->serialized();
    plugin = own->deserializePlugin(node.c_str(), data.data(), data.size());
    if (plugin == nullptr) fail("its deserializePlugin gave no plugin");
  } else {
    plugin = own->createPlugin(node.c_str(), fields->collection());
    if (plugin == nullptr) fail("its createPlugin gave no plugin");
  }
  if (kindOf(*plugin) == PluginVersion::kV2_DYNAMICEXT) {
    return std::make_unique<Dynamic>(plugin, std::move(fields));
  }
  return std::make_unique<Batched>(plugin, std::move(fields));
}

}  // namespace glassrt::nvinfer::GLASSRT_RELEASE_NAMESPACE
