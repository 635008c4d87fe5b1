#include "nvinfer/plugins/registry.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <fstream>
#include <iterator>

#include "nvinfer/support/failures.h"

namespace glassrt::nvinfer {
namespace {

using nvinfer1::IPluginCreatorInterface;

std::string orEmpty(char const* given) { return given != nullptr ? given : ""; }

std::string realPath(std::string const& path) {
  std::array<char, PATH_MAX> resolved{};
  return realpath(path.c_str(), resolved.data()) != nullptr ? resolved.data() : path;
}

std::string fileOf(void const* address) {
  Dl_info info{};
  void* map = nullptr;
  if (dladdr1(address, &info, &map, RTLD_DL_LINKMAP) == 0) return "";
  return realPath(static_cast<link_map*>(map)->l_name);
}

// dlsym alone would also search what the library depends on.
template <typename Function>
Function* ownFunction(void* handle, std::string const& file, char const* name) {
  void* found = dlsym(handle, name);
  return found != nullptr && fileOf(found) == file ? reinterpret_cast<Function*>(found) : nullptr;
}

// Opening a library for NVIDIA's binary interface would run code that needs TensorRT itself.
void refuseForeign(std::string const& path) {
  std::ifstream file(path, std::ios::binary);
  std::string const data(std::istreambuf_iterator<char>(file), {});
  if (data.find("nvinfer") != std::string::npos && data.find("glassrt_") == std::string::npos) {
    fail(path + " was compiled with NVIDIA's headers. Compile it with `glassrt config --cflags`");
  }
}

bool isNamed(Creator const& creator, std::string const& name, std::string const& version,
             std::string const& space) {
  return creator.name == name && creator.version == version && creator.space == space;
}

bool holds(std::vector<Creator> const& creators, IPluginCreatorInterface const* object) {
  return std::any_of(creators.begin(), creators.end(),
                     [&](Creator const& creator) { return creator.object == object; });
}

class LoggerFinder : public nvinfer1::ILoggerFinder {
  nvinfer1::ILogger* findLogger() override { return getLogger(); }
};

}  // namespace

// It is never destroyed, because registrars may end after the library's static objects.
Registry& Registry::instance() {
  static auto* const registry = new Registry;
  return *registry;
}

std::vector<Creator> Registry::all() const {
  std::lock_guard const lock(mutex_);
  return creators_;
}

bool Registry::registerCreator(IPluginCreatorInterface& creator, char const* space) noexcept {
  return logged(*getLogger(), false, [&] {
    creator.glassrtRegisteredIn(orEmpty(space).c_str());
    bool const isV3 = orEmpty(creator.getInterfaceInfo().kind) == "PLUGIN CREATOR_V3ONE";
    // The object may be on the heap, but its virtual table is in the file that has its code.
    Creator const added{
        &creator,
        orEmpty(creator.getPluginName()),
        orEmpty(creator.getPluginVersion()),
        isV3 && orEmpty(space).empty() ? orEmpty(creator.getPluginNamespace()) : orEmpty(space),
        fileOf(*reinterpret_cast<void* const*>(&creator)),
        isV3,
        creator.glassrtReleaseMark()};
    std::lock_guard const lock(mutex_);
    for (Creator const& other : creators_) {
      if (isNamed(other, added.name, added.version, added.space) && other.file == added.file) {
        return false;
      }
    }
    creators_.push_back(added);
    return true;
  });
}

bool Registry::deregisterCreator(IPluginCreatorInterface const& creator) noexcept {
  std::lock_guard const lock(mutex_);
  return std::erase_if(creators_, [&](Creator const& x) { return x.object == &creator; }) != 0;
}

IPluginCreatorInterface* Registry::getCreator(char const* name, char const* version,
                                              char const* space) noexcept {
  return logged<IPluginCreatorInterface*>(*getLogger(), nullptr, [&] {
    return find(orEmpty(name), orEmpty(version), orEmpty(space), "").object;
  });
}

IPluginCreatorInterface* Registry::creatorOfV2(char const* name, char const* version,
                                               char const* space) noexcept {
  return logged<IPluginCreatorInterface*>(*getLogger(), nullptr, [&] {
    Creator const found = find(orEmpty(name), orEmpty(version), orEmpty(space), "");
    if (found.isV3) fail("the plugin " + found.name + " is an IPluginV3; use getCreator");
    return found.object;
  });
}

IPluginCreatorInterface* const* Registry::creators(int32_t* count, bool onlyV2) const noexcept {
  thread_local std::vector<IPluginCreatorInterface*> listed;
  listed.clear();
  for (Creator const& creator : all()) {
    if (!onlyV2 || !creator.isV3) listed.push_back(creator.object);
  }
  if (count != nullptr) *count = static_cast<int32_t>(listed.size());
  return listed.data();
}

Creator Registry::find(std::string const& name, std::string const& version,
                       std::string const& space, std::string const& library) {
  for (auto const& creators : {library.empty() ? std::vector<Creator>() : open(library), all()}) {
    for (Creator const& creator : creators) {
      if (isNamed(creator, name, version, space)) return creator;
    }
  }
  fail("no plugin " + name + " of version " + version + " is registered in the namespace \"" +
       space + "\". Link its library, or load it with getPluginRegistry()->loadLibrary");
}

std::vector<Creator> Registry::open(std::string const& path) {
  std::lock_guard const lock(librariesMutex_);
  return opened(path).creators;
}

Registry::Library& Registry::opened(std::string const& path) {
  if (auto const known = libraries_.find(realPath(path)); known != libraries_.end()) {
    return known->second;
  }
  std::vector<Creator> const before = all();
  refuseForeign(path);
  void* handle = dlopen(realPath(path).c_str(), RTLD_NOW);
  link_map* map = nullptr;
  if (handle == nullptr || dlinfo(handle, RTLD_DI_LINKMAP, &map) != 0) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): each thread has its own
    fail("cannot load the library " + path + ": " + orEmpty(dlerror()));
  }
  std::string const file = realPath(map->l_name);
  registerExported(handle, file);
  Library library{handle, {}, dlsym(handle, "glassrt_plugin_describe") != nullptr};
  for (Creator const& creator : all()) {
    if (creator.file == file || !holds(before, creator.object)) library.creators.push_back(creator);
  }
  return libraries_.emplace(file, library).first->second;
}

void Registry::registerExported(void* handle, std::string const& file) {
  static LoggerFinder finder;
  if (auto* set = ownFunction<void(nvinfer1::ILoggerFinder*)>(handle, file, "setLoggerFinder")) {
    set(&finder);
  }
  for (char const* name : {"getCreators", "getPluginCreators"}) {
    if (auto* get = ownFunction<IPluginCreatorInterface* const*(int32_t&)>(handle, file, name)) {
      int32_t count = 0;
      IPluginCreatorInterface* const* exported = get(count);
      for (int32_t i = 0; i < count; ++i) {
        registerCreator(*exported[i], exported[i]->getPluginNamespace());
      }
    }
  }
  if (auto* init = ownFunction<bool(void*, char const*)>(handle, file, "initLibNvInferPlugins")) {
    init(getLogger(), "");
  }
}

Registry::PluginLibraryHandle Registry::loadLibrary(char const* path) noexcept {
  return logged<void*>(*getLogger(), nullptr, [&] {
    std::lock_guard const lock(librariesMutex_);
    Library& library = opened(orEmpty(path));
    library.isListed = true;
    std::lock_guard const creatorsLock(mutex_);
    for (Creator const& creator : library.creators) {
      if (!holds(creators_, creator.object)) creators_.push_back(creator);
    }
    return library.handle;
  });
}

void Registry::deregisterLibrary(PluginLibraryHandle handle) noexcept {
  std::lock_guard const lock(librariesMutex_);
  for (auto& [path, library] : libraries_) {
    if (library.handle != handle) continue;
    library.isListed = false;
    for (Creator const& creator : library.creators) deregisterCreator(*creator.object);
  }
}

std::vector<std::string> Registry::librariesWithOurAbi() const {
  std::lock_guard const lock(librariesMutex_);
  std::vector<std::string> paths;
  for (auto const& [path, library] : libraries_) {
    if (library.hasOurAbi && library.isListed) paths.push_back(path);
  }
  return paths;
}

}  // namespace glassrt::nvinfer

nvinfer1::IPluginRegistry* glassrt_tensorrt_registry() noexcept {
  return &glassrt::nvinfer::Registry::instance();
}
