// The tensors that a context keeps from one run to the next, and what the host knows of them.
#pragma once

#include "cuda/memory.h"
#include "plan/plan.h"
#include "runtime/last_run.h"

namespace glassrt {

// A size that only the data decides outgrew its capacity. The run can be repeated with more.
struct OutOfRoom : std::exception {
  OutOfRoom(int capacity, Int needed) : capacity(capacity), needed(needed) {}
  int capacity;
  Int needed;
};

class KeptState {
 public:
  KeptState(const Plan& plan, const Gpu& gpu, const Stream& stream, LastRun& last_run);

  void reset();
  // Lays it out for these sizes. In use, only its room can change.
  void settle(const Sizes& sizes);
  // Throws unless a run fits. Gives the lengths after it, if the host can tell.
  std::optional<Shape> admit(const Sizes& sizes, const std::vector<Given>& inputs);
  void ran(std::optional<Shape> lengths);
  void forget_lengths() { lengths_.reset(); }

  Address address(size_t slot) const { return addresses_[slot]; }
  GlassRTStateInfo info(size_t position);

  bool in_use = false;  // since the last reset, so that its shapes are settled

 private:
  int64_t bytes_of(const std::vector<Shape>& shapes, size_t slot) const;
  int64_t total_bytes(const std::vector<Shape>& shapes) const;
  void lay_out(const std::vector<Shape>& shapes);
  void move_to(const std::vector<Shape>& shapes);
  const Shape& lengths();
  std::optional<Shape> lengths_after(Sizes sizes, const std::vector<Given>& inputs);

  const Signature& signature_;
  const Stream& stream_;
  LastRun& last_run_;
  Arena arena_;
  std::vector<Shape> shapes_;  // of the slots: the tensors, and then each length as a scalar
  std::vector<Address> addresses_;
  std::optional<Shape> lengths_;  // none if only the device knows
};

}  // namespace glassrt
