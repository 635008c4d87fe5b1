// Plugins' host code. It comes from the caller, and never from the engine's file.
#pragma once

#include <deque>
#include <memory>

#include "cuda/functions.h"

namespace glassrt {

// What one step calls, for as long as the engine lasts.
class Plugin {
 public:
  Plugin(const HostCode& code, const GlassRTLoadOptions& options);
  Plugin(const Plugin&) = delete;
  ~Plugin();

 private:
  friend class PluginInstance;

  bool ask_hosts(const GlassRTLoadOptions& options);
  bool ask_libraries(const GlassRTLoadOptions& options);
  [[noreturn]] void fail_with(const char* who, int status, const char* message) const;

  const HostCode& code_;
  std::vector<GlassRTAttribute> attributes_;
  GlassRTPluginNode node_ = {};
  GlassRTPluginHost host_ = {};
  void* opened_ = nullptr;
  int (*enqueue_)(const GlassRTCall*) = nullptr;  // a library's
};

// A plugin in one context.
class PluginInstance {
 public:
  explicit PluginInstance(const Plugin& plugin);
  PluginInstance(const PluginInstance&) = delete;
  ~PluginInstance();

  void enqueue(const std::vector<Placed>& operands, Handle stream);

 private:
  const Plugin& plugin_;
  void* attached_ = nullptr;
};

}  // namespace glassrt
