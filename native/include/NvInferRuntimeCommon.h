// The process's registry of plugin creators.
#ifndef GLASSRT_NV_INFER_RUNTIME_COMMON_H
#define GLASSRT_NV_INFER_RUNTIME_COMMON_H

#include "NvInferRuntimePlugin.h"

namespace nvinfer1 {

class IPluginRegistry {
 public:
  using PluginLibraryHandle = void*;

  virtual bool registerCreator(IPluginCreatorInterface& creator,
                               char const* pluginNamespace) noexcept = 0;
  virtual bool deregisterCreator(IPluginCreatorInterface const& creator) noexcept = 0;
  virtual IPluginCreatorInterface* getCreator(char const* name, char const* version,
                                              char const* pluginNamespace = "") noexcept = 0;
  // Takes a library of TensorRT's plugins, or one that implements glassrt_plugin.h.
  virtual PluginLibraryHandle loadLibrary(char const* path) noexcept = 0;
  virtual void deregisterLibrary(PluginLibraryHandle handle) noexcept = 0;

  // A list lasts until this thread asks for another.
  IPluginCreatorInterface* const* getAllCreators(int32_t* count) const noexcept {
    return creators(count, false);
  }
  GLASSRT_PER_RELEASE IPluginCreator* const* getPluginCreatorList(int32_t* count) const noexcept {
    return reinterpret_cast<IPluginCreator* const*>(creators(count, true));
  }
  GLASSRT_PER_RELEASE IPluginCreator* getPluginCreator(char const* name, char const* version,
                                                       char const* pluginNamespace = "") noexcept {
    return static_cast<IPluginCreator*>(creatorOfV2(name, version, pluginNamespace));
  }

 protected:
  virtual IPluginCreatorInterface* const* creators(int32_t* count, bool onlyV2) const noexcept = 0;
  virtual IPluginCreatorInterface* creatorOfV2(char const* name, char const* version,
                                               char const* pluginNamespace) noexcept = 0;
  virtual ~IPluginRegistry() = default;
};

}  // namespace nvinfer1

extern "C" TENSORRTAPI nvinfer1::IPluginRegistry* glassrt_tensorrt_registry() noexcept;
// That of the newest runtime or builder, or else one that writes to stderr.
extern "C" TENSORRTAPI nvinfer1::ILogger* glassrt_tensorrt_logger() noexcept;

// They have no symbols, which a library for NVIDIA's binary interface could find.
static inline nvinfer1::IPluginRegistry* getPluginRegistry() noexcept {
  return glassrt_tensorrt_registry();
}
static inline nvinfer1::ILogger* getLogger() noexcept { return glassrt_tensorrt_logger(); }

namespace nvinfer1 {

template <typename Creator>
class PluginRegistrar {
 public:
  PluginRegistrar() { glassrt_tensorrt_registry()->registerCreator(creator_, ""); }
  ~PluginRegistrar() { glassrt_tensorrt_registry()->deregisterCreator(creator_); }
  PluginRegistrar(PluginRegistrar const&) = delete;
  PluginRegistrar& operator=(PluginRegistrar const&) = delete;

 private:
  Creator creator_{};
};

}  // namespace nvinfer1

#define REGISTER_TENSORRT_PLUGIN(name) \
  static nvinfer1::PluginRegistrar<name> pluginRegistrar##name {}

#endif
