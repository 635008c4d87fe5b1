#include "nvinfer/plugins/adapter.h"

#include "nvinfer/support/failures.h"

namespace glassrt::nvinfer {

Tensors::Tensors(Value const& described) : inputCount(described[0].as<int32_t>()) {
  for (Value const& x : described[1].items()) {
    Tensor const& added =
        all.emplace_back(Tensor{x[0].as<nvinfer1::DataType>(), x[1].as<nvinfer1::TensorFormat>(),
                                x[2].sizes(), x[3].sizes(), x[4].sizes(), x[5].sizes()});
    size_t const rank = added.dims.size();
    if (rank > nvinfer1::Dims64::MAX_DIMS) fail("TensorRT's plugins take at most 8 axes");
    if (added.min.size() != rank || added.opt.size() != rank || added.max.size() != rank) {
      fail("its bounds do not fit its tensors");
    }
  }
  if (inputCount < 0 || outputCount() < 1) fail("it has no outputs");
}

Tensors Tensors::at(Sizes Tensor::* point) const {
  Tensors fixed = *this;
  for (Tensor& tensor : fixed.all) tensor.dims = tensor.*point;
  return fixed;
}

std::unique_ptr<Adapter> adapterFor(Creator const& creator, std::string const& node,
                                    Value const& source, nvinfer1::TensorRTPhase phase) {
  bool const isNewest = creator.releaseMark == GLASSRT_RELEASE_MARK;
  return (isNewest ? release10::adapterFor : release8::adapterFor)(creator, node, source, phase);
}

}  // namespace glassrt::nvinfer
