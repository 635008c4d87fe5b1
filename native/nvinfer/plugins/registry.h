// The creators in this process, and the libraries that they came from.
#pragma once

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "NvInferRuntimeCommon.h"

namespace glassrt::nvinfer {

struct Creator {
  nvinfer1::IPluginCreatorInterface* object;
  std::string name, version, space;
  std::string file;  // the library that has its code; empty for the program itself
  bool isV3;
  std::string releaseMark;
};

class Registry final : public nvinfer1::IPluginRegistry {
 public:
  static Registry& instance();

  std::vector<Creator> all() const;
  // The library's creators. Opens it, unless that has been done.
  std::vector<Creator> open(std::string const& path);
  // Two libraries may have creators of one name. This one's go first, if it is not empty.
  Creator find(std::string const& name, std::string const& version, std::string const& space,
               std::string const& library);
  // Those that loadLibrary was given, and that implement glassrt_plugin.h.
  std::vector<std::string> librariesWithOurAbi() const;

  bool registerCreator(nvinfer1::IPluginCreatorInterface& creator,
                       char const* space) noexcept override;
  bool deregisterCreator(nvinfer1::IPluginCreatorInterface const& creator) noexcept override;
  nvinfer1::IPluginCreatorInterface* getCreator(char const* name, char const* version,
                                                char const* space) noexcept override;
  PluginLibraryHandle loadLibrary(char const* path) noexcept override;
  void deregisterLibrary(PluginLibraryHandle handle) noexcept override;

 private:
  struct Library {
    void* handle;
    std::vector<Creator> creators;
    bool hasOurAbi;
    bool isListed = true;  // until deregisterLibrary. Its code stays, since engines may call it
  };

  nvinfer1::IPluginCreatorInterface* const* creators(int32_t* count,
                                                     bool onlyV2) const noexcept override;
  nvinfer1::IPluginCreatorInterface* creatorOfV2(char const* name, char const* version,
                                                 char const* space) noexcept override;
  Library& opened(std::string const& path);
  void registerExported(void* handle, std::string const& file);

  // The loader's lock is held while a library registers, so the first is never held to load one.
  mutable std::mutex mutex_;
  std::vector<Creator> creators_;
  mutable std::recursive_mutex librariesMutex_;
  std::map<std::string, Library> libraries_;  // by their real paths
};

}  // namespace glassrt::nvinfer
