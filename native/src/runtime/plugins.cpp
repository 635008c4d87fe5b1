#include "runtime/plugins.h"

#include <dlfcn.h>

#include <algorithm>
#include <span>

#include "support/advice.h"
#include "support/json.h"

namespace glassrt {
namespace {

// Room for a plugin's message, with a last zero that it is not told of.
struct Message {
  static constexpr size_t kBytes = 1024;
  char data[kBytes + 1] = {};
};

template <class Pointer>
Pointer exported(void* library, const char* name) {
  return reinterpret_cast<Pointer>(dlsym(library, name));
}

// It is never closed, since CUDA's runtime inside it may not survive that.
void* open_library(const std::string& path) {
  const std::string as_file = path.find('/') == std::string::npos ? "./" + path : path;
  void* library = dlopen(as_file.c_str(), RTLD_NOW);
  if (library == nullptr) {
    const char* cause = dlerror();  // NOLINT(concurrency-mt-unsafe): glibc has one for each thread
    fail(GLASSRT_ERROR_PLUGIN, "cannot load the library ", path, ": ", cause);
  }
  return library;
}

bool describes(const char* description, const std::string& op_type, const char* path) {
  try {
    const Json parsed = Json::parse(description != nullptr ? description : "");
    for (const Json& op :
         parsed.kind() == Json::Kind::list ? parsed.list() : std::span(&parsed, 1)) {
      expect(op["abi"].wide() == GLASSRT_PLUGIN_ABI, "its ABI is not ", GLASSRT_PLUGIN_ABI);
      if (op["op_type"].string() == op_type) return true;
    }
    return false;
  } catch (const Error& error) {
    fail(GLASSRT_ERROR_PLUGIN, "the library ", path, " describes itself wrongly: ", error.what());
  }
}

GlassRTAttribute as_in_the_abi(const PluginAttribute& x) {
  static constexpr int64_t kNoIntegers = 0;
  GlassRTAttribute attribute{x.name.c_str(), x.count, nullptr, nullptr, nullptr};
  if (x.kind == PluginAttribute::text) {
    attribute.text = x.characters.c_str();
  } else if (x.kind == PluginAttribute::floats && x.count > 0) {
    attribute.floats = x.reals.data();
  } else {
    attribute.ints = x.count > 0 ? x.integers.data() : &kNoIntegers;
  }
  return attribute;
}

}  // namespace

Plugin::Plugin(const HostCode& code, const GlassRTLoadOptions& options) : code_(code) {
  for (const PluginAttribute& x : code.attributes) attributes_.push_back(as_in_the_abi(x));
  const auto count = [&](HostCode::Role role) {
    return static_cast<int32_t>(std::count(code.roles.begin(), code.roles.end(), role));
  };
  node_ = {
      code.node.c_str(),      code.op_type.c_str(),    code.domain.c_str(),
      code.code.c_str(),      code.format.c_str(),     code.file.c_str(),
      count(HostCode::input), count(HostCode::output), static_cast<int32_t>(attributes_.size()),
      attributes_.data()};
  if (ask_hosts(options) || (code.code == "library" && ask_libraries(options))) return;
  const std::string file = code.file.substr(code.file.rfind('/') + 1);
  if (code.code == "library") {
    fail(GLASSRT_ERROR_PLUGIN, "this engine calls a library for ", code.op_type, " (", file,
         "), which an engine file never holds. Give its path among the plugin libraries");
  }
  fail(GLASSRT_ERROR_NEEDS_PYTHON, "this engine calls the Python code of a plugin for ",
       code.op_type, " (", file, "), so only Python can run it: ", advice::kRunInPython,
       " --plugin FILE");
}

Plugin::~Plugin() {
  if (opened_ != nullptr && host_.close != nullptr) host_.close(opened_);
}

bool Plugin::ask_hosts(const GlassRTLoadOptions& options) {
  for (const auto& host : std::span(options.plugin_hosts, options.plugin_host_count)) {
    require(host.open != nullptr && host.enqueue != nullptr, "a plugin host lacks open or enqueue");
    Message message;
    const int status = host.open(host.user, &node_, &opened_, message.data, Message::kBytes);
    if (status != 0) fail_with("opening it", status, message.data);
    if (opened_ != nullptr) return host_ = host, true;
  }
  return false;
}

// A library that a Python file describes does not say what it is for, so it comes second.
bool Plugin::ask_libraries(const GlassRTLoadOptions& options) {
  std::vector<void*> fitting, silent;
  for (const char* path : std::span(options.plugin_libraries, options.plugin_library_count)) {
    require(path != nullptr, "the path of a plugin library is NULL");
    void* library = open_library(path);
    if (dlsym(library, "glassrt_plugin_enqueue") == nullptr) continue;
    const auto describe = exported<const char* (*)()>(library, "glassrt_plugin_describe");
    if (describe != nullptr && !describes(describe(), code_.op_type, path)) continue;
    std::vector<void*>& kind = describe != nullptr ? fitting : silent;
    if (std::find(kind.begin(), kind.end(), library) == kind.end()) kind.push_back(library);
  }
  if (fitting.empty()) fitting = silent;
  if (fitting.size() > 1) {
    fail(GLASSRT_ERROR_PLUGIN, "several of the libraries could be the one for ", code_.op_type,
         "; exactly one has to name it in glassrt_plugin_describe");
  }
  if (fitting.empty()) return false;
  enqueue_ = exported<decltype(enqueue_)>(fitting[0], "glassrt_plugin_enqueue");
  return true;
}

void Plugin::fail_with(const char* who, int status, const char* message) const {
  fail(GLASSRT_ERROR_PLUGIN, code_.op_type, " ", quote(code_.node), ": ", who, " returned ", status,
       ": ", *message != '\0' ? message : "it gave no message");
}

PluginInstance::PluginInstance(const Plugin& plugin) : plugin_(plugin), attached_(plugin.opened_) {
  if (plugin.host_.attach == nullptr) return;
  Message message;
  const int status = plugin.host_.attach(plugin.opened_, &attached_, message.data, Message::kBytes);
  if (status != 0) plugin.fail_with("attaching it", status, message.data);
}

PluginInstance::~PluginInstance() {
  const GlassRTPluginHost& host = plugin_.host_;
  if (host.attach != nullptr && host.detach != nullptr) host.detach(attached_);
}

void PluginInstance::enqueue(const std::vector<Placed>& operands, Handle stream) {
  GlassRTCall call = {};
  std::vector<GlassRTTensor> inputs, outputs;
  for (size_t i = 0; i < operands.size(); i++) {
    const Placed& x = operands[i];
    const GlassRTTensor tensor{
        reinterpret_cast<void*>(x.address), x.dtype != nullptr ? x.dtype->code : GLASSRT_ABSENT,
        static_cast<int32_t>(x.shape.size()), x.shape.data(), x.strides.data()};
    const HostCode::Role role = plugin_.code_.roles[i];
    if (role == HostCode::workspace) {
      call.workspace = tensor.data;
      call.workspace_bytes = x.shape.empty() ? 0 : x.shape[0];
    } else {
      (role == HostCode::input ? inputs : outputs).push_back(tensor);
    }
  }
  const GlassRTPluginNode& node = plugin_.node_;
  Message message;
  call.abi = GLASSRT_PLUGIN_ABI;
  call.op_type = node.op_type;
  call.inputs = inputs.data(), call.input_count = node.input_count;
  call.outputs = outputs.data(), call.output_count = node.output_count;
  call.attributes = node.attributes, call.attribute_count = node.attribute_count;
  call.error = message.data, call.error_bytes = Message::kBytes;
  call.stream = stream;
  const int status = plugin_.enqueue_ != nullptr ? plugin_.enqueue_(&call)
                                                 : plugin_.host_.enqueue(attached_, &call);
  if (status != 0) plugin_.fail_with("its library", status, message.data);
}

}  // namespace glassrt
