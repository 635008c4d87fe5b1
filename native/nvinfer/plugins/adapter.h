// One interface over all of TensorRT's, of either release. Its methods throw on failure.
#pragma once

#include <memory>

#include "NvInferPluginBase.h"
#include "nvinfer/plugins/registry.h"
#include "nvinfer/support/value.h"

namespace glassrt::nvinfer {

struct Tensor {
  nvinfer1::DataType type;
  nvinfer1::TensorFormat format;
  Sizes dims;  // with -1 for a size that varies, until a run
  Sizes min, opt, max;
};

struct Tensors {
  // From [the number of inputs, [[type, format, dims, min, opt, max]...]].
  explicit Tensors(Value const& described);
  // With the sizes of &Tensor::opt, for example.
  Tensors at(Sizes Tensor::* point) const;
  int32_t outputCount() const { return static_cast<int32_t>(all.size()) - inputCount; }

  int32_t inputCount;
  std::vector<Tensor> all;  // the inputs, and then the outputs
};

struct Resources {
  cudnnContext* cudnn;
  cublasContext* cublas;
  nvinfer1::IGpuAllocator* allocator;
};

class Adapter {
 public:
  using Types = std::vector<nvinfer1::DataType>;
  using Shapes = std::vector<nvinfer1::DimsExprs>;
  virtual ~Adapter() = default;

  virtual int32_t outputCount() = 0;
  virtual Types outputTypes(Types const& inputs) = 0;
  virtual Shapes outputShapes(Shapes const& inputs, Shapes const& shapeInputs,
                              nvinfer1::IExprBuilder& builder) = 0;
  // Whether it takes the first axis of all its tensors for one batch.
  virtual bool isBatched() { return false; }
  virtual int32_t aliasedInput(int32_t /*output*/) { return -1; }
  virtual bool supports(Tensors const& tensors, int32_t position) = 0;
  virtual Sizes tactics(Tensors const& /*tensors*/) { return {}; }
  // Readies it for these formats, and gives what an engine keeps of it.
  virtual Value saved(Tensors const& tensors, int32_t tactic) = 0;
  // At the tensors' largest sizes.
  virtual size_t workspaceBytes(Tensors const& tensors) = 0;

  virtual void attach(Resources const& resources, int32_t tactic) = 0;
  virtual void reshape(Tensors const& tensors) = 0;
  virtual bool watchesAddresses() const { return false; }  // wants `reshape` when they change
  virtual void enqueue(void const* const* inputs, void* const* outputs, void* workspace,
                       cudaStream_t stream) = 0;
};

// `source` is a list of fields, each [name, type, bytes], or the bytes of a V2 plugin.
std::unique_ptr<Adapter> adapterFor(Creator const& creator, std::string const& node,
                                    Value const& source, nvinfer1::TensorRTPhase phase);

// adapters.cpp is compiled for each release.
namespace release8 {
decltype(nvinfer::adapterFor) adapterFor;
}
namespace release10 {
decltype(nvinfer::adapterFor) adapterFor;
}

}  // namespace glassrt::nvinfer
