// A network, with the tensors and layers that the client has asked for.
#pragma once

#include <map>

#include "nvinfer/building/session.h"

namespace glassrt::nvinfer {

class Network final : public nvinfer1::INetworkDefinition, public Remote {
 public:
  Network(std::shared_ptr<Session> session, Value number);
  ~Network() override;

  // Each object there has one object here, so that pointers can be compared.
  nvinfer1::ITensor* tensor(Value const& number) const;

  char const* getName() const noexcept override { return kept(get("name")); }
  void setName(char const* name) noexcept override { set("name", name); }
  int32_t getNbInputs() const noexcept override { return valueOr(get("num_inputs"), 0); }
  int32_t getNbOutputs() const noexcept override { return valueOr(get("num_outputs"), 0); }
  int32_t getNbLayers() const noexcept override { return valueOr(get("num_layers"), 0); }
  nvinfer1::ITensor* getInput(int32_t index) const noexcept override;
  nvinfer1::ITensor* getOutput(int32_t index) const noexcept override;
  nvinfer1::ILayer* getLayer(int32_t index) const noexcept override;
  void markOutput(nvinfer1::ITensor& tensor) noexcept override;
  void unmarkOutput(nvinfer1::ITensor& tensor) noexcept override;

 private:
  class Tensor;
  class Layer;
  mutable std::map<int64_t, std::unique_ptr<Tensor>> tensors_;
  mutable std::map<int64_t, std::unique_ptr<Layer>> layers_;
};

}  // namespace glassrt::nvinfer
