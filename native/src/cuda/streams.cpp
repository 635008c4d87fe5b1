// Puts commands straight into a stream.
#include "cuda/sink.h"

namespace glassrt {
namespace {

constexpr int kThreadLocalCapture = 1;
constexpr unsigned kReplaceDependencies = 1;

class StreamSink final : public Sink {
 public:
  StreamSink(const Gpu& gpu, Handle stream) : Sink(gpu), stream_(stream) {}

  void launch(const KernelCall& call, bool early, const char* name) override {
    const LaunchAttribute attribute;
    const LaunchConfig config{call.grid, call.block, call.shared_bytes, stream_, &attribute, early};
    check(cu.LaunchKernelEx(&config, call.function, call.pointers().data(), nullptr),
          "launching \"", name, "\"");
  }

  void copy(const Copy& copy) override {
    check(cu.MemcpyAsync(copy.target, copy.source, copy.bytes, stream_), "copying a tensor");
  }

  void fill(const Fill& fill) override {
    check(cu.MemsetD8Async(fill.target, fill.value, fill.bytes, stream_), "clearing memory");
  }

  void call_host(const CallHost& call, const char* name) override {
    if (call.capturable) return call.call(stream_);
    if (is_capturing(stream_)) {
      fail(GLASSRT_ERROR_DEVICE, "step ", quote(name), " cannot be part of a capture: its library ",
           "waits for the GPU, allocates, or ignores the stream that it is given");
    }
    // It may use any stream, so nothing else runs beside it.
    synchronize(stream_);
    call.call(stream_);
    gpu.wait_for_all_streams();
  }

  void decide(const Conditional& conditional, const char* name) override {
    if (!is_capturing(stream_)) {
      drive_from_host(conditional, stream_, [&](size_t block) { emit(conditional.blocks[block]); });
    } else if (gpu.has_conditional_nodes()) {
      Sink::decide(conditional, name);
    } else {
      fail(GLASSRT_ERROR_DEVICE, "step ", quote(name), " cannot be part of a capture: this driver ",
           "has no conditional nodes (they came with CUDA 12.4), so the host has to read its ",
           "condition");
    }
  }

  Handle graph() override { return capture().graph; }

  void add_node(ConditionalNode& node) override {
    const Capture now = capture();
    Handle added = nullptr;
    check(cu.GraphAddNode(&added, now.graph, now.last, nullptr, now.count, &node), kDoing);
    check(cu.StreamUpdateCaptureDependencies(stream_, &added, nullptr, 1, kReplaceDependencies),
          kDoing);
  }

  // A capture inside the caller's, since a library in the body needs a stream.
  void inside(Handle body, const std::function<void(Sink&)>& emit_body) override {
    const Stream inner(gpu);
    StreamSink sink(gpu, inner.handle);
    check(
        cu.StreamBeginCaptureToGraph(inner.handle, body, nullptr, nullptr, 0, kThreadLocalCapture),
        kDoing);
    try {
      emit_body(sink);
    } catch (...) {
      cu.StreamEndCapture(inner.handle, &body);
      throw;
    }
    check(cu.StreamEndCapture(inner.handle, &body), kDoing);
  }

 private:
  static constexpr const char* kDoing = "adding an If or a Loop to a capture";

  struct Capture {
    Handle graph = nullptr;
    const Handle* last = nullptr;
    size_t count = 0;
  };

  Capture capture() const {
    Capture found;
    int status = 0;
    uint64_t id = 0;
    const void* edges = nullptr;
    check(cu.StreamGetCaptureInfo(stream_, &status, &id, &found.graph, &found.last, &edges,
                                  &found.count),
          kDoing);
    return found;
  }

  Handle stream_;
};

}  // namespace

void emit_to_stream(const Gpu& gpu, std::span<const Command> commands, Handle stream) {
  StreamSink(gpu, stream).emit(commands);
}

}  // namespace glassrt
