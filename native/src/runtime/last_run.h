// Lets the host wait for a run without keeping its stream, which the caller may destroy.
#pragma once

#include "cuda/gpu.h"

namespace glassrt {

// An event costs an enqueue about as much again as its graph's launch does. Most callers wait for
// their own stream, so events are recorded only for one who is expected to wait here, or has.
class LastRun {
 public:
  LastRun(const Gpu& gpu, bool expects_waits) : gpu_(gpu), records_(expects_waits) {
    check(cu.EventCreate(&event_, kNoTiming), "making an event");
    held_ = Held(gpu, [event = event_] { cu.EventDestroy(event); });
  }

  void queued_on(Handle stream) {
    const bool is_marked = records_ && cu.EventRecord(event_, stream) == 0;
    where_ = is_marked ? before_event : anywhere;
  }

  // The caller's graph may now run it on any stream, at any time.
  void captured() { is_captured_ = true; }
  bool is_captured() const { return is_captured_; }

  void wait() {
    if (is_captured_ || where_ == anywhere) {
      gpu_.wait_for_all_streams();
    } else if (where_ == before_event) {
      check(cu.EventSynchronize(event_), "running the engine");
    }
    ended();
  }

  void expect_waits() { records_ = true; }
  void ended() { where_ = nowhere; }

 private:
  static constexpr unsigned kNoTiming = 2;

  const Gpu& gpu_;
  Handle event_ = nullptr;
  Held held_;
  bool records_, is_captured_ = false;
  enum : uint8_t { nowhere, before_event, anywhere } where_ = nowhere;
};

}  // namespace glassrt
