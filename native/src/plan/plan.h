// The parts of glassrt/plan/plan.py that a run needs. That file says what they mean.
#pragma once

#include "plan/signature.h"

namespace glassrt {

constexpr int64_t kCounterSetBytes = int64_t{4} * 4096;
constexpr int64_t kFirstFault = 1 << 30;
constexpr int kEarlyStatus = 1;

struct Buffer {
  enum Place : uint8_t { arena, weight, input, output, state, kept, counters, alarm, generator };

  Place place;
  DType dtype;
  Dim count;
  int position;
  std::vector<int> above;

  int64_t bytes(const Sizes& sizes) const {
    return times(std::max<int64_t>(0, sizes(count)), dtype->bytes());
  }
};

struct TmaTile {
  int item_bytes;
  int swizzle;
  Shape box;
  bool is_im2col = false;
  Shape lower, upper, strides;
};

struct Kernel {
  std::string entry;
  std::vector<std::string> parameters;
  std::string cubin;
  bool is_triton;
  bool dependent_launch;
  bool prefers_shared_memory;
  int warps;
  int shared_bytes;
  std::vector<TmaTile> tma_tiles;
};

struct Argument {
  enum Kind : uint8_t { null, address, tensor_map, integer, real };

  Kind kind = null;
  int buffer = 0;
  Dim value;  // an integer, or a tensor map's offset
  double number = 0;
  Dims sizes, strides;
};

// Of a kernel, or of host code.
struct Launch {
  std::vector<Argument> arguments;
  int kernel = -1;
  Dims grid, threads;
  Dim shared_bytes;
  int host_code = -1;
  bool capturable = true;
};

struct Variant {
  Dims guard;
  std::vector<Launch> launches;
};

struct Step {
  enum Kind : uint8_t { kernel, copy, branch, loop };

  Kind kind = kernel;
  std::string name;
  std::vector<int> reads, writes;
  std::optional<std::vector<int>> waits;
  std::vector<Variant> variants;
  bool is_plugin = false;
  int condition = 0;
  std::vector<std::vector<Step>> blocks;  // then and else, or a loop's body
};

struct PluginAttribute {
  enum Kind : uint8_t { ints, floats, text };

  std::string name;
  Kind kind = ints;
  int64_t count = 0;
  std::vector<int64_t> integers;
  std::vector<double> reals;
  std::string characters;
};

// A plugin's host code, as one step calls it.
struct HostCode {
  enum Role : uint8_t { input, output, workspace };

  std::string code, node, op_type, domain, format, file;
  std::vector<Role> roles;  // of the call's arguments
  std::vector<PluginAttribute> attributes;
};

struct Fault {
  std::string message;
  int capacity = -1;  // the symbol that has to grow, if one does
  Dim needed;
  bool is_overflow = false;
};

struct ArenaLayout {
  std::vector<int64_t> offsets;  // by buffer
  int64_t bytes = 0;
};

struct Plan {
  int architecture = 0;
  Atoms atoms;
  Signature signature;
  std::vector<Buffer> buffers;
  std::vector<int> arena_order;
  std::vector<Kernel> kernels;
  std::vector<Step> steps;
  std::vector<HostCode> host_code;
  std::vector<int> device_dims;
  std::vector<Fault> faults;
  bool resets_status = false;
  int library_steps = 0;  // that had a call of cuBLASLt or cuDNN, which the reader has dropped

  int64_t state_words() const { return 1 + std::ssize(device_dims) + resets_status; }
  int64_t counter_bytes() const;
  bool has_blocks() const;
  ArenaLayout arena_layout(const Sizes& sizes) const;
  // Of an input or an output, with any device dims at their upper bounds.
  int64_t room_for(size_t tensor, const Sizes& sizes) const;
};

}  // namespace glassrt
