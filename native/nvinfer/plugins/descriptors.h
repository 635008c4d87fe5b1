// Our descriptions of tensors and fields, as the release that is being compiled has them.
#pragma once

#include <limits>

#include "NvInferRuntimePlugin.h"
#include "nvinfer/plugins/adapter.h"
#include "nvinfer/support/failures.h"

namespace glassrt::nvinfer::GLASSRT_RELEASE_NAMESPACE {

// Without the first `skipped` axes.
inline nvinfer1::Dims dimsOf(Sizes const& sizes, size_t skipped = 0) {
  using Size = nvinfer1::glassrt_detail::Size;
  nvinfer1::Dims dims{};
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] > std::numeric_limits<Size>::max()) fail("a size does not fit its Dims");
    if (axis >= skipped) dims.d[dims.nbDims++] = static_cast<Size>(sizes[axis]);
  }
  return dims;
}

inline std::vector<nvinfer1::PluginTensorDesc> descsOf(Tensors const& tensors, size_t skipped = 0) {
  std::vector<nvinfer1::PluginTensorDesc> descs;
  descs.reserve(tensors.all.size());
  for (Tensor const& x : tensors.all)
    descs.push_back({dimsOf(x.dims, skipped), x.type, x.format, 1});
  return descs;
}

inline std::vector<nvinfer1::DynamicPluginTensorDesc> rangesOf(Tensors const& tensors) {
  std::vector<nvinfer1::DynamicPluginTensorDesc> ranges;
  ranges.reserve(tensors.all.size());
  for (Tensor const& x : tensors.all) {
    ranges.push_back(
        {{dimsOf(x.dims), x.type, x.format, 1}, dimsOf(x.min), dimsOf(x.max), dimsOf(x.opt)});
  }
  return ranges;
}

// Calls a method that takes the inputs' descriptors, their count, the outputs' and theirs.
template <typename Object, typename Method, typename Desc>
auto withSplit(Object* object, Method method, std::vector<Desc> const& descs,
               Tensors const& tensors) {
  return (object->*method)(descs.data(), tensors.inputCount, descs.data() + tensors.inputCount,
                           tensors.outputCount());
}

inline void check(int32_t status, char const* method) {
  if (status != 0) fail("its " + std::string(method) + " returned " + std::to_string(status));
}

inline size_t bitsOf(nvinfer1::PluginFieldType type) {
  using Type = nvinfer1::PluginFieldType;
  if (type == Type::kDIMS) return 8 * sizeof(nvinfer1::Dims);
  if (type == Type::kFLOAT64 || type == Type::kINT64) return 64;
  if (type == Type::kFLOAT32 || type == Type::kINT32) return 32;
  if (type == Type::kFLOAT16 || type == Type::kINT16 || type == Type::kBF16) return 16;
  return type == Type::kINT4 || type == Type::kFP4 ? 4 : 8;
}

// Plugins may keep pointers into their fields, so the fields last as long as they do.
class Fields {
 public:
  explicit Fields(Value source) : source_(std::move(source)) {
    if (!source_.isList()) return;
    for (Value const& field : source_.items()) {
      auto const type = field[1].as<nvinfer1::PluginFieldType>();
      char const* data = field[2].isNothing() ? nullptr : field[2].bytes().c_str();
      size_t const length = data != nullptr ? 8 * field[2].bytes().size() / bitsOf(type) : 0;
      fields_.emplace_back(field[0].bytes().c_str(), data, type, static_cast<int32_t>(length));
    }
    collection_ = {static_cast<int32_t>(fields_.size()), fields_.data()};
  }

  static Value copied(nvinfer1::PluginFieldCollection const& collection) {
    Value::List all;
    for (int32_t i = 0; i < collection.nbFields; ++i) {
      nvinfer1::PluginField const& field = collection.fields[i];
      Value data;
      if (field.data != nullptr && field.length >= 0) {
        size_t const bytes = (static_cast<size_t>(field.length) * bitsOf(field.type) + 7) / 8;
        data = std::string(static_cast<char const*>(field.data), bytes);
      }
      all.push_back(list(field.name != nullptr ? field.name : "", field.type, data));
    }
    return all;
  }

  bool isSerialized() const { return !source_.isList(); }
  std::string const& serialized() const { return source_.bytes(); }
  nvinfer1::PluginFieldCollection const* collection() const { return &collection_; }

 private:
  Value source_;
  std::vector<nvinfer1::PluginField> fields_;
  nvinfer1::PluginFieldCollection collection_{};
};

}  // namespace glassrt::nvinfer::GLASSRT_RELEASE_NAMESPACE
