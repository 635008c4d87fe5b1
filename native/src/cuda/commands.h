// Work for a GPU, with every size and address known.
#pragma once

#include <span>
#include <variant>

#include "cuda/functions.h"

namespace glassrt {

struct Command;
using Commands = std::vector<Command>;

struct Copy {
  Address target, source;
  int64_t bytes;
};

struct Fill {
  Address target;
  int64_t bytes;
  uint8_t value = 0;
};

struct CallHost {
  std::function<void(Handle stream)> call;
  bool capturable;
};

// An If or a Loop. After a fault, which `status` shows, no block runs.
struct Conditional {
  bool is_loop;
  Address condition, status;
  Handle set_condition;  // null if the driver has no conditional nodes
  std::vector<Commands> blocks;
};

struct Command {
  std::variant<KernelCall, Copy, Fill, CallHost, Conditional> work;
  const char* name;  // of its step or its tensor
  int id = -1;
  // The ids of the earlier commands that it waits for. With none, it runs after all earlier
  // commands and before all later ones. List order is always right too.
  std::optional<std::vector<int>> waits = std::nullopt;
};

// Puts them straight into a stream, which its owner may be capturing.
void emit_to_stream(const Gpu& gpu, std::span<const Command> commands, Handle stream);

// Commands made ready to launch many times: one CUDA graph, unless the host has a part.
class Replay {
 public:
  Replay(const Gpu& gpu, std::span<const Command> commands);  // which must outlive it

  void launch(Handle stream) const;
  Handle only_graph() const { return parts_.size() == 1 ? parts_[0].graph : nullptr; }

 private:
  struct Part {
    Handle graph = nullptr;
    Held held;
    const Command* on_host = nullptr;
    std::vector<Replay> blocks;
  };

  const Gpu* gpu_;
  std::vector<Part> parts_;
};

}  // namespace glassrt
