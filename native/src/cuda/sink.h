// One routine walks commands, and puts them into a sink: a stream, or a graph.
#pragma once

#include "cuda/commands.h"

namespace glassrt {

using Nodes = std::vector<Handle>;

class Sink {
 public:
  explicit Sink(const Gpu& gpu) : gpu(gpu) {}
  Sink(const Sink&) = delete;
  virtual ~Sink() = default;

  // Leaves the sink where its next work waits for all of the commands.
  void emit(std::span<const Command> commands);

  // An early kernel may start before the kernel in front of it has ended.
  virtual void launch(const KernelCall& call, bool early, const char* name) = 0;
  virtual void copy(const Copy& copy) = 0;
  virtual void fill(const Fill& fill) = 0;
  virtual void call_host(const CallHost& call, const char* name) = 0;
  virtual void decide(const Conditional& conditional, const char* name);

  // The nodes that its next work waits for, if it can branch.
  virtual Nodes* last() { return nullptr; }
  virtual Handle graph() = 0;  // that the work becomes a part of
  virtual void add_node(ConditionalNode& node) = 0;
  virtual void inside(Handle body, const std::function<void(Sink&)>& emit_body) = 0;

  const Gpu& gpu;
};

// Runs an If or a Loop by reading its condition back each time.
void drive_from_host(const Conditional& conditional, Handle stream,
                     const std::function<void(size_t block)>& run);

}  // namespace glassrt
