// For plugins that were written inside TensorRT's source tree, and include its plugin.h.
// It has a folder of its own, which is searched last, because many projects have such a file.
#ifndef GLASSRT_PLUGIN_COMMON_PLUGIN_H
#define GLASSRT_PLUGIN_COMMON_PLUGIN_H

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "NvInferPlugin.h"

#ifndef ASSERT
#define ASSERT(condition)                                                                \
  do {                                                                                   \
    if (!(condition)) {                                                                  \
      std::fprintf(stderr, "%s:%d: %s does not hold\n", __FILE__, __LINE__, #condition); \
      std::abort();                                                                      \
    }                                                                                    \
  } while (false)
#endif
#ifndef PLUGIN_ASSERT
#define PLUGIN_ASSERT ASSERT
#endif

namespace nvinfer1 {
namespace plugin {

class BaseCreator : public IPluginCreator {
 public:
  void setPluginNamespace(char const* name) override { mNamespace = name; }
  char const* getPluginNamespace() const override { return mNamespace.c_str(); }

 protected:
  std::string mNamespace;
};

}  // namespace plugin
}  // namespace nvinfer1

#endif
