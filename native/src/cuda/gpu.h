// A CUDA context. It is the caller's, who may destroy or reset it while we hold things in it.
#pragma once

#include <functional>
#include <utility>

#include "cuda/driver.h"

namespace glassrt {

class Gpu {
 public:
  // The thread's context if it is on that GPU, or else the primary one. Any GPU suits -1.
  explicit Gpu(int wanted);
  Gpu(const Gpu&) = delete;

  bool is_current() const;  // and so alive. It is the quicker question
  bool is_alive() const;
  bool has_programmatic_edges() const { return driver >= 12030; }
  bool has_conditional_nodes() const { return driver >= 12040; }
  void wait_for_all_streams() const;

  int number = 0;
  int architecture = 0;
  int driver = 0;
  int64_t memory_bytes = 0;
  Handle context = nullptr;

 private:
  void find_witness();

  uint64_t id_ = 0;
  // Even asking about a destroyed context's handle may crash. Asking about an address is safe, so
  // a byte that dies with the context stands witness for it.
  struct Witness {
    Address address = 0;
    uint64_t id = 0;
  } witness_;
};

// Makes a context current. Calls then neither fail during a capture nor spoil it.
class Current {
 public:
  explicit Current(const Gpu& gpu);
  explicit Current(Handle alive);
  Current(const Current&) = delete;
  ~Current();

 private:
  int capture_mode_;
};

// Releases something, unless the context has gone and taken it along.
class Held {
 public:
  Held() = default;
  Held(const Gpu& gpu, std::function<void()> release) : gpu_(&gpu), release_(std::move(release)) {}
  Held(Held&& other) noexcept { *this = std::move(other); }
  Held& operator=(Held&& other) noexcept;
  ~Held();

 private:
  const Gpu* gpu_ = nullptr;
  std::function<void()> release_;
};

// From here on, the context must be current.

class Stream {
 public:
  explicit Stream(const Gpu& gpu);

  // These return when the work is done.
  void upload(Address target, const void* source, int64_t bytes) const;
  void zero(Address target, int64_t bytes) const;

  Handle handle = nullptr;

 private:
  Held held_;
};

void download(void* target, Address source, int64_t bytes, Handle stream);
void synchronize(Handle stream);
bool is_capturing(Handle stream);

}  // namespace glassrt
