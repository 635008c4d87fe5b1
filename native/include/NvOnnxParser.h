// Reads an ONNX model into a network.
#ifndef GLASSRT_NV_ONNX_PARSER_H
#define GLASSRT_NV_ONNX_PARSER_H

#include <vector>  // programs count on it

#include "NvInfer.h"

namespace nvonnxparser {

using OnnxParserFlags = uint32_t;

// clang-format off
enum class OnnxParserFlag : int32_t { kNATIVE_INSTANCENORM };
enum class ErrorCode : int32_t {
  kSUCCESS, kINTERNAL_ERROR, kMEM_ALLOC_FAILED, kMODEL_DESERIALIZE_FAILED, kINVALID_VALUE,
  kINVALID_GRAPH, kINVALID_NODE, kUNSUPPORTED_GRAPH, kUNSUPPORTED_NODE
};
// clang-format on

// Its parser owns it.
class IParserError {
 public:
  virtual ErrorCode code() const noexcept = 0;
  virtual char const* desc() const noexcept = 0;
  virtual int32_t node() const noexcept = 0;
  virtual char const* nodeName() const noexcept = 0;
  virtual char const* nodeOperator() const noexcept = 0;
  char const* file() const noexcept { return ""; }
  char const* func() const noexcept { return ""; }
  int32_t line() const noexcept { return 0; }

 protected:
  virtual ~IParserError() = default;
};

class IParser : public nvinfer1::glassrt_detail::Owned {
 public:
  // The path says where the model's external weights are.
  virtual bool parse(void const* model, size_t size, char const* path = nullptr) noexcept = 0;
  virtual bool parseFromFile(char const* path, int32_t verbosity) noexcept = 0;
  virtual bool supportsOperator(char const* name) const noexcept = 0;
  virtual int32_t getNbErrors() const noexcept = 0;
  virtual IParserError const* getError(int32_t index) const noexcept = 0;
  virtual void clearErrors() noexcept = 0;

  // These have no effect.
  void setFlag(OnnxParserFlag) noexcept {}
  void setFlags(OnnxParserFlags) noexcept {}
  void clearFlag(OnnxParserFlag) noexcept {}
};

}  // namespace nvonnxparser

extern "C" TENSORRTAPI nvonnxparser::IParser* glassrt_tensorrt_parser(
    nvinfer1::INetworkDefinition* network, nvinfer1::ILogger* logger) noexcept;

namespace nvonnxparser {

static inline IParser* createParser(nvinfer1::INetworkDefinition& network,
                                    nvinfer1::ILogger& logger) noexcept {
  return glassrt_tensorrt_parser(&network, &logger);
}

// Nothing can call it, since there is no IRefitter.
class IParserRefitter : public nvinfer1::glassrt_detail::Owned {};

static inline IParserRefitter* createParserRefitter(nvinfer1::IRefitter&,
                                                    nvinfer1::ILogger&) noexcept {
  return nullptr;
}

}  // namespace nvonnxparser

#endif
