// Puts commands into CUDA graphs, node by node. A capture would be shorter. But while one lasts,
// any thread that waits for the whole device fails, and so does the capture.
#include <algorithm>

#include "cuda/sink.h"

namespace glassrt {
namespace {

constexpr int64_t kWidestRow = 1 << 30;  // a node copies rows, whose pitch has 31 bits

class GraphSink final : public Sink {
 public:
  GraphSink(const Gpu& gpu, Handle graph) : Sink(gpu), graph_(graph) {}

  void launch(const KernelCall& call, bool early, const char* name) override {
    const auto adding = [name](int status) { check(status, "launching \"", name, "\""); };
    const std::vector<void*> pointers = call.pointers();
    const KernelNode kernel{call.function, call.grid, call.block, call.shared_bytes,
                            pointers.data()};
    early = early && gpu.has_programmatic_edges();
    Handle node = nullptr;
    adding(cu.GraphAddKernelNode(&node, graph_, early ? nullptr : earlier(),
                                 early ? 0 : last_.size(), &kernel));
    const ProgrammaticEdge edge;
    if (early) adding(cu.GraphAddDependencies(graph_, earlier(), &node, &edge, 1));
    last_ = {node};
  }

  void copy(const Copy& copy) override {
    for (int64_t offset = 0; offset < copy.bytes; offset += kWidestRow) {
      CopyNode row;
      row.source.address = copy.source + offset;
      row.target.address = copy.target + offset;
      row.width = std::min(kWidestRow, copy.bytes - offset);
      Handle node = nullptr;
      check(cu.GraphAddMemcpyNode(&node, graph_, earlier(), last_.size(), &row, gpu.context),
            "copying a tensor");
      last_ = {node};
    }
  }

  void fill(const Fill& fill) override {
    const FillNode row{fill.target, 0, fill.value, 1, static_cast<size_t>(fill.bytes), 1};
    Handle node = nullptr;
    check(cu.GraphAddMemsetNode(&node, graph_, earlier(), last_.size(), &row, gpu.context),
          "clearing memory");
    last_ = {node};
  }

  void call_host(const CallHost& /*call*/, const char* name) override {
    fail(GLASSRT_ERROR_INTERNAL, quote(name), " needs a stream, so it belongs between graphs");
  }

  Nodes* last() override { return &last_; }
  Handle graph() override { return graph_; }

  void add_node(ConditionalNode& conditional) override {
    Handle node = nullptr;
    check(cu.GraphAddNode(&node, graph_, earlier(), nullptr, last_.size(), &conditional),
          "adding an If or a Loop to a CUDA graph");
    last_ = {node};
  }

  void inside(Handle body, const std::function<void(Sink&)>& emit_body) override {
    GraphSink sink(gpu, body);
    emit_body(sink);
  }

 private:
  const Handle* earlier() const { return last_.empty() ? nullptr : last_.data(); }

  Handle graph_;
  Nodes last_;
};

// Only a capture can learn a library's launches, so it is called in every run instead.
bool needs_host(const Command& command) {
  const auto* conditional = std::get_if<Conditional>(&command.work);
  if (conditional == nullptr) return std::holds_alternative<CallHost>(command.work);
  for (const Commands& block : conditional->blocks) {
    if (std::any_of(block.begin(), block.end(), needs_host)) return true;
  }
  return conditional->set_condition == nullptr;
}

Handle instantiated(const Gpu& gpu, std::span<const Command> commands) {
  Handle graph = nullptr, ready = nullptr;
  check(cu.GraphCreate(&graph, 0), "making a CUDA graph");
  const Held held(gpu, [graph] { cu.GraphDestroy(graph); });
  GraphSink(gpu, graph).emit(commands);
  check(cu.GraphInstantiateWithFlags(&ready, graph, 0), "instantiating a CUDA graph");
  return ready;
}

}  // namespace

Replay::Replay(const Gpu& gpu, std::span<const Command> commands) : gpu_(&gpu) {
  while (!commands.empty()) {
    Part& part = parts_.emplace_back();
    const size_t count =
        std::find_if(commands.begin(), commands.end(), needs_host) - commands.begin();
    if (count > 0) {
      part.graph = instantiated(gpu, commands.first(count));
      part.held = Held(gpu, [graph = part.graph] { cu.GraphExecDestroy(graph); });
    } else {
      part.on_host = commands.data();
      if (const auto* conditional = std::get_if<Conditional>(&part.on_host->work)) {
        for (const Commands& block : conditional->blocks) part.blocks.emplace_back(gpu, block);
      }
    }
    commands = commands.subspan(std::max<size_t>(count, 1));
  }
}

void Replay::launch(Handle stream) const {
  for (const Part& part : parts_) {
    if (part.graph != nullptr) {
      check(cu.GraphLaunch(part.graph, stream), "launching a CUDA graph");
    } else if (const auto* conditional = std::get_if<Conditional>(&part.on_host->work)) {
      drive_from_host(*conditional, stream,
                      [&](size_t block) { part.blocks[block].launch(stream); });
    } else {
      emit_to_stream(*gpu_, {part.on_host, 1}, stream);
    }
  }
}

}  // namespace glassrt
