// Networks, and the parser that fills them.
#include "nvinfer/building/network.h"

#include <deque>

#include "NvOnnxParser.h"
#include "nvinfer/runtime/engine.h"

namespace glassrt::nvinfer {

using nvinfer1::DataType;
using nvinfer1::ITensor;

class Network::Tensor final : public ITensor, public Remote {
 public:
  using Remote::Remote;

  char const* getName() const noexcept override { return kept(get("name")); }
  void setName(char const* name) noexcept override { set("name", name); }
  DataType getType() const noexcept override { return valueOr(get("dtype"), DataType::kFLOAT); }
  void setType(DataType type) noexcept override { set("dtype", member("DataType", type)); }
  void setAllowedFormats(uint32_t formats) noexcept override { set("allowed_formats", formats); }
  bool setDynamicRange(float min, float max) noexcept override {
    return valueOr(call("set_dynamic_range", list(min, max)), false);
  }
  bool dynamicRangeIsSet() const noexcept override { return !get("dynamic_range").isNothing(); }
  bool isShapeTensor() const noexcept override { return is("is_shape_tensor"); }
  bool isExecutionTensor() const noexcept override { return is("is_execution_tensor"); }
  bool isNetworkInput() const noexcept override { return is("is_network_input"); }
  bool isNetworkOutput() const noexcept override { return is("is_network_output"); }

 private:
  bool is(char const* what) const { return valueOr(get(what), false); }

  Dims64 shape() const noexcept override {
    Value const sizes = get("shape");
    return sizes.isNothing()
               ? kNoDims
               : logged(session->logger(), kNoDims, [&] { return dimsOf(sizes.sizes()); });
  }

  void setShape(Dims64 const& dims) noexcept override {
    logged(session->logger(), false, [&] {
      set("shape", sizesOf(dims));
      return true;
    });
  }
};

class Network::Layer final : public nvinfer1::ILayer, public Remote {
 public:
  Layer(Network const& network, Value const& number)
      : Remote(network.session, number), network_(network) {}

  char const* getName() const noexcept override { return kept(get("name")); }
  nvinfer1::LayerType getType() const noexcept override {
    return valueOr(get("type"), nvinfer1::LayerType::kIDENTITY);
  }
  int32_t getNbInputs() const noexcept override { return valueOr(get("num_inputs"), 0); }
  int32_t getNbOutputs() const noexcept override { return valueOr(get("num_outputs"), 0); }
  ITensor* getInput(int32_t index) const noexcept override {
    return network_.tensor(call("get_input", list(index)));
  }
  ITensor* getOutput(int32_t index) const noexcept override {
    return network_.tensor(call("get_output", list(index)));
  }
  void setPrecision(DataType type) noexcept override { set("precision", member("DataType", type)); }
  void setOutputType(int32_t index, DataType type) noexcept override {
    call("set_output_type", list(index, member("DataType", type)));
  }

 private:
  Network const& network_;
};

Network::Network(std::shared_ptr<Session> session, Value number)
    : Remote(std::move(session), std::move(number)) {}

Network::~Network() = default;

ITensor* Network::tensor(Value const& number) const {
  if (number.isNothing()) return nullptr;
  auto& own = tensors_[number.integer()];
  if (!own) own = std::make_unique<Tensor>(session, number);
  return own.get();
}

ITensor* Network::getInput(int32_t index) const noexcept {
  return tensor(call("get_input", list(index)));
}

ITensor* Network::getOutput(int32_t index) const noexcept {
  return tensor(call("get_output", list(index)));
}

nvinfer1::ILayer* Network::getLayer(int32_t index) const noexcept {
  Value const number = call("get_layer", list(index));
  if (number.isNothing()) return nullptr;
  auto& own = layers_[number.integer()];
  if (!own) own = std::make_unique<Layer>(*this, number);
  return own.get();
}

void Network::markOutput(ITensor& tensor) noexcept {
  call("mark_output", list(static_cast<Tensor&>(tensor).reference()));
}

void Network::unmarkOutput(ITensor& tensor) noexcept {
  call("unmark_output", list(static_cast<Tensor&>(tensor).reference()));
}

namespace {

class ParserError final : public nvonnxparser::IParserError, Remote {
 public:
  using Remote::Remote;

  nvonnxparser::ErrorCode code() const noexcept override {
    return valueOr(call("code"), nvonnxparser::ErrorCode::kINTERNAL_ERROR);
  }
  char const* desc() const noexcept override { return kept(call("desc")); }
  int32_t node() const noexcept override { return valueOr(call("node"), -1); }
  char const* nodeName() const noexcept override { return kept(call("node_name")); }
  char const* nodeOperator() const noexcept override { return kept(call("node_operator")); }
};

class Parser final : public nvonnxparser::IParser, Remote {
 public:
  using Remote::Remote;

  bool parse(void const* model, size_t size, char const* path) noexcept override {
    return logged(session->logger(), false, [&] {
      if (model == nullptr) fail("the model is a null pointer");
      return withPlugins(
          "parse", list(list("bytes", std::string(static_cast<char const*>(model), size)), path));
    });
  }

  bool parseFromFile(char const* path, int32_t /*verbosity*/) noexcept override {
    return logged(session->logger(), false,
                  [&] { return withPlugins("parse_from_file", list(path)); });
  }

  bool supportsOperator(char const* name) const noexcept override {
    return logged(session->logger(), false,
                  [&] { return withPlugins("supports_operator", list(name)); });
  }

  int32_t getNbErrors() const noexcept override { return valueOr(get("num_errors"), 0); }

  nvonnxparser::IParserError const* getError(int32_t index) const noexcept override {
    Value const number = call("get_error", list(index));
    return number.isNothing() ? nullptr : &errors_.emplace_back(session, number);
  }

  void clearErrors() noexcept override { call("clear_errors"); }

 private:
  bool withPlugins(char const* method, Value const& arguments) const {
    session->catchUp();
    return valueOr(call(method, arguments), false);
  }

  mutable std::deque<ParserError> errors_;
};

}  // namespace
}  // namespace glassrt::nvinfer

// Its messages go to the builder's logger.
nvonnxparser::IParser* glassrt_tensorrt_parser(nvinfer1::INetworkDefinition* network,
                                               nvinfer1::ILogger* logger) noexcept {
  using namespace glassrt::nvinfer;
  return logged<nvonnxparser::IParser*>(*logger, nullptr, [&] {
    if (network == nullptr) fail("a parser needs a network");
    auto const& own = *static_cast<Network*>(network);
    return made<Parser>(own, own.session->request(list("parser", own.reference())));
  });
}
