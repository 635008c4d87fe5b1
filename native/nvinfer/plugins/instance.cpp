#include "nvinfer/plugins/instance.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "nvinfer/plugins/adapter.h"
#include "nvinfer/support/driver.h"
#include "nvinfer/support/failures.h"

namespace glassrt::nvinfer {
namespace {

// What an engine keeps of a plugin's node. compiler/frontend/tensorrt_plugins.py writes it.
struct State {
  State(Value const& stored, std::string const& library, bool clearsOutputs)
      : creator(Registry::instance().find(stored[0].bytes(), stored[1].bytes(), stored[2].bytes(),
                                          library)),
        node(stored[4].bytes()),
        saved(stored[5]),
        tactic(stored[6].as<int32_t>()),
        tensors(stored[7]),
        positions(stored[8].sizes()),
        aliases(stored[9].sizes()),
        cleared(stored[10].sizes()),
        clearsOutputs(clearsOutputs) {
    if (creator.releaseMark != stored[3].bytes()) {
      fail(
          "its library was compiled for another release of TensorRT than when the engine was "
          "built; build the engine again");
    }
  }

  Creator creator;
  std::string node;
  Value saved;
  int32_t tactic;
  Tensors tensors;
  Sizes positions;     // of its inputs among the node's, which has shape inputs too
  Sizes aliases;       // for each output, the input that it changes in place, or -1
  Sizes cleared;       // the outputs that it need not write all of
  bool clearsOutputs;  // all of them
};

class Allocator final : public nvinfer1::IGpuAllocator {
  void* allocate(uint64_t size, uint64_t /*alignment*/, uint32_t /*flags*/) override {
    return logged<void*>(*getLogger(), nullptr,
                         [&] { return size != 0 ? driver::allocate(size) : nullptr; });
  }
  void free(void* memory) override { driver::release(memory); }
};

// Release 8 gives plugins a handle of cuBLAS and one of cuDNN. Only one that links them can tell.
class Handle {
 public:
  Handle(Creator const& creator, std::string const& prefix, std::string const& suffix) {
    if (creator.releaseMark == GLASSRT_RELEASE_MARK) return;
    void* file =
        dlopen(creator.file.empty() ? nullptr : creator.file.c_str(), RTLD_NOW | RTLD_NOLOAD);
    auto const find = [&](char const* verb) {
      return dlsym(file, (prefix + verb + suffix).c_str());
    };
    auto* create = reinterpret_cast<int (*)(void**)>(find("Create"));
    setStream_ = reinterpret_cast<decltype(setStream_)>(find("SetStream"));
    destroy_ = reinterpret_cast<decltype(destroy_)>(find("Destroy"));
    if (create != nullptr && create(&handle) != 0) fail(prefix + "Create failed");
  }
  ~Handle() {
    if (handle != nullptr) destroy_(handle);
  }
  Handle(Handle const&) = delete;
  Handle& operator=(Handle const&) = delete;

  void use(cudaStream_t stream) const {
    if (handle != nullptr) setStream_(handle, stream);
  }

  void* handle = nullptr;

 private:
  int (*setStream_)(void*, cudaStream_t) = nullptr;
  int (*destroy_)(void*) = nullptr;
};

size_t bytesOf(GlassRTTensor const& tensor, nvinfer1::DataType type) {
  using Type = nvinfer1::DataType;
  auto const count = static_cast<size_t>(glassrt_size(&tensor));
  if (type == Type::kINT64) return 8 * count;
  if (type == Type::kFLOAT || type == Type::kINT32) return 4 * count;
  return type == Type::kHALF || type == Type::kBF16 ? 2 * count : count;
}

// A node's plugin in one context.
class Instance {
 public:
  explicit Instance(State const& state)
      : state_(state),
        tensors_(state.tensors),
        cudnn_(state.creator, "cudnn", ""),
        cublas_(state.creator, "cublas", "_v2"),
        plugin_(
            adapterFor(state.creator, state.node, state.saved, nvinfer1::TensorRTPhase::kRUNTIME)),
        addresses_(tensors_.all.size()) {
    static Allocator allocator;
    plugin_->attach({static_cast<cudnnContext*>(cudnn_.handle),
                     static_cast<cublasContext*>(cublas_.handle), &allocator},
                    state.tactic);
  }

  ~Instance() { home_.enter(); }

  void enqueue(GlassRTCall const& call) {
    auto* const stream = static_cast<cudaStream_t>(call.stream);
    if (call.output_count != tensors_.outputCount()) fail("its state does not fit its node");
    for (size_t i = 0; i < addresses_.size(); ++i) take(i, tensorOf(call, i));
    if (isStale_) reshape(call.workspace_bytes);
    void** outputs = addresses_.data() + tensors_.inputCount;
    for (int32_t i = 0; i < call.output_count; ++i) {
      size_t const bytes = bytesOf(call.outputs[i], tensors_.all[tensors_.inputCount + i].type);
      if (int64_t const input = state_.aliases.at(i); input >= 0) {
        driver::copy(outputs[i], call.inputs[positionOf(call, input)].data, bytes, stream);
      } else if (state_.clearsOutputs ||
                 std::count(state_.cleared.begin(), state_.cleared.end(), i) != 0) {
        driver::clear(outputs[i], bytes, stream);
      }
    }
    cudnn_.use(stream);
    cublas_.use(stream);
    void* workspace = workspaces_.empty() ? call.workspace : workspaces_.back().get();
    plugin_->enqueue(addresses_.data(), outputs, workspace, stream);
  }

 private:
  int64_t positionOf(GlassRTCall const& call, size_t input) const {
    int64_t const position = state_.positions.at(input);
    if (position < 0 || position >= call.input_count) fail("its state does not fit its node");
    return position;
  }

  // Others may still need an input that it changes, so it gets the output's copy of that.
  GlassRTTensor const& tensorOf(GlassRTCall const& call, size_t i) const {
    if (i >= static_cast<size_t>(tensors_.inputCount)) return call.outputs[i - tensors_.inputCount];
    for (int32_t output = 0; output < call.output_count; ++output) {
      if (state_.aliases.at(output) == static_cast<int64_t>(i)) return call.outputs[output];
    }
    return call.inputs[positionOf(call, i)];
  }

  void take(size_t i, GlassRTTensor const& given) {
    Sizes& dims = tensors_.all[i].dims;
    if (static_cast<size_t>(given.rank) != dims.size()) fail("its state does not fit its node");
    isStale_ |= !std::equal(dims.begin(), dims.end(), given.shape) ||
                (addresses_[i] != given.data && plugin_->watchesAddresses());
    std::copy_n(given.shape, given.rank, dims.begin());
    addresses_[i] = given.data;
  }

  // A size with no profile can outgrow the bounds, and with them the engine's workspace.
  void reshape(int64_t givenBytes) {
    for (Tensor& tensor : tensors_.all) {
      for (size_t axis = 0; axis < tensor.dims.size(); ++axis) {
        hasGrown_ |= tensor.dims[axis] > tensor.max[axis];
        tensor.min[axis] = std::min(tensor.min[axis], tensor.dims[axis]);
        tensor.max[axis] = std::max(tensor.max[axis], tensor.dims[axis]);
      }
    }
    plugin_->reshape(tensors_);
    size_t const needed = hasGrown_ ? plugin_->workspaceBytes(tensors_) : 0;
    if (size_t const has = std::max(ownBytes_, static_cast<size_t>(givenBytes)); needed > has) {
      size_t const bytes = std::max(needed, has + has / 2);
      workspaces_.emplace_back(driver::allocate(bytes), driver::release);
      ownBytes_ = bytes;
    }
    isStale_ = hasGrown_ = false;
  }

  driver::Home home_;  // it is the last to end
  State state_;
  Tensors tensors_;
  Handle cudnn_, cublas_;
  std::unique_ptr<Adapter> plugin_;
  std::vector<void*> addresses_;
  bool isStale_ = true, hasGrown_ = false;
  // The older ones stay, because a caller's graph may still use them.
  std::vector<std::unique_ptr<void, bool (*)(void*)>> workspaces_;
  size_t ownBytes_ = 0;
};

template <typename Action>
int reported(char* error, size_t errorBytes, Action const& action) noexcept {
  try {
    action();
    return 0;
  } catch (std::exception const& failure) {
    std::snprintf(error, errorBytes, "%s", failure.what());
    return 1;
  }
}

GlassRTAttribute const* attributeOf(GlassRTPluginNode const& node, char const* name) {
  for (int32_t i = 0; i < node.attribute_count; ++i) {
    if (std::strcmp(node.attributes[i].name, name) == 0) return &node.attributes[i];
  }
  return nullptr;
}

// `library` is null, or the path of the one to take the creator from.
int open(void* library, GlassRTPluginNode const* node, void** plugin, char* error,
         size_t errorBytes) {
  return reported(error, errorBytes, [&] {
    GlassRTAttribute const* stored = attributeOf(*node, "tensorrt_state");
    if (stored == nullptr || stored->text == nullptr) return;
    *plugin = new State(Value::decoded({stored->text, static_cast<size_t>(stored->count)}),
                        library != nullptr ? static_cast<char const*>(library) : "",
                        attributeOf(*node, "tensorrt_clears_outputs") != nullptr);
  });
}

int attach(void* plugin, void** instance, char* error, size_t errorBytes) {
  return reported(error, errorBytes,
                  [&] { *instance = new Instance(*static_cast<State*>(plugin)); });
}

int enqueue(void* instance, GlassRTCall const* call) {
  return reported(call->error, static_cast<size_t>(call->error_bytes),
                  [&] { static_cast<Instance*>(instance)->enqueue(*call); });
}

}  // namespace

GlassRTPluginHost pluginHost() {
  return {nullptr,
          open,
          [](void* plugin) { delete static_cast<State*>(plugin); },
          attach,
          [](void* instance) { delete static_cast<Instance*>(instance); },
          enqueue};
}

}  // namespace glassrt::nvinfer

// Python's runtime calls plugins through the same host as libglassrt does.
extern "C" TENSORRTAPI void glassrt_tensorrt_host(GlassRTPluginHost* host) {
  *host = glassrt::nvinfer::pluginHost();
}
