// A context's memory on the GPU, and its runs, which are cached by sizes and addresses.
#pragma once

#include "runtime/lowering.h"
#include "runtime/state.h"

namespace glassrt {

// Where the caller has the inputs and outputs.
struct Binding {
  std::vector<Given> inputs;
  std::vector<Address> addresses;
};

struct Run {
  Sizes sizes;
  Commands commands;
  std::optional<Replay> replay;
  bool deserves_a_graph;
  uint64_t last_use;
};

class Executor {
 public:
  Executor(const Engine& engine, uint32_t flags);
  Executor(const Executor&) = delete;
  ~Executor();

  // With the fewest driver calls. False, with nothing queued, unless the run is a single graph and
  // the stream is not capturing. All else here needs the context to be current.
  bool launch_if_simple(const Run& run, Handle stream);
  std::shared_ptr<Run> prepare(const Sizes& sizes, const Binding& binding);
  void launch(Run& run, Handle stream);
  // The engine's own place for each input and output.
  std::vector<Address> staging_addresses(const Sizes& sizes);

  // Waits for the run. Gives its sizes with the device dims, and its fault or null.
  std::pair<Sizes, const Fault*> outcome(const Run& run);
  // The latest fault since the previous call, which costs no wait.
  const Fault* take_alarm();

  void seed(uint64_t seed);
  void take_back_run();  // which has failed, and is to be repeated with the same random numbers

  Stream stream;
  LastRun last_run;
  KeptState state;

 private:
  void reserve_ahead(const Sizes& sizes, int64_t most_bytes);
  void check_memory_limit(const Sizes& sizes) const;
  std::vector<Address> buffer_addresses(const Sizes& sizes, const std::vector<Address>& tensors);
  bool needs_staging(size_t tensor, const Sizes& sizes, const Binding& binding) const;
  bool resets_its_status(const Commands& commands) const;
  Commands commands_for(const Sizes& sizes, const Binding& binding);
  const Fault* fault_of(int64_t status) const;

  const Engine& engine_;
  const Plan& plan_;
  bool uses_graphs_;
  Arena arena_, staging_;
  // The state words and the counters, which a fault resets. Then an alarm that nobody hears, and
  // the generator.
  int64_t words_bytes_, resettable_bytes_;
  Allocation bookkeeping_;
  Address generator_;
  volatile int32_t* alarm_ = nullptr;
  Held pinned_;
  std::deque<PluginInstance> plugins_;
  std::map<std::vector<int64_t>, std::shared_ptr<Run>> runs_;
  uint64_t clock_ = 0;
};

}  // namespace glassrt
