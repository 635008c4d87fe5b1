// What the caller has set on a context, and the runs that follow from it.
#pragma once

#include "runtime/executor.h"

namespace glassrt {

class Context {
 public:
  Context(std::shared_ptr<const Engine> engine, uint32_t flags);  // with its CUDA context current

  void set_shape(int tensor, const GlassRTShape& shape);
  void set_address(int tensor, Address address);
  void set_values(int tensor, const void* values);
  Shape shape(int tensor);
  int64_t bytes(int tensor);

  void enqueue(Handle stream);
  const Sizes& wait();
  Shape result_shape(int tensor);

  void run(const void* const* inputs);
  void read(int tensor, void* target, int64_t bytes);

  const Engine& engine() const { return *engine_; }
  Executor& executor() { return executor_; }

 private:
  const TensorSpec& spec(int tensor) const;
  const TensorSpec& input_spec(int tensor) const;
  bool is_input(int tensor) const { return static_cast<size_t>(tensor) < binding_.inputs.size(); }
  int64_t given_bytes(size_t input) const;

  Sizes solve(const std::vector<Given>& inputs) const;
  const Sizes& current_sizes(std::optional<Handle> stream);
  bool sizes_lie_on_the_gpu() const;
  bool stage_growing_inputs(const Sizes& sizes, Binding& binding, Commands& copies);
  void queue(const Sizes& sizes, Binding binding, Handle stream, bool admits);
  void grow(const OutOfRoom& shortage);
  [[noreturn]] void fail_with(const Fault& fault) const;
  void find_outcome();
  Binding upload(const std::vector<Given>& inputs, const void* const* data, const Sizes& sizes);
  bool run_once(const std::vector<Given>& inputs, const void* const* data);

  std::shared_ptr<const Engine> engine_;
  const Plan& plan_;
  Arena host_copies_;  // for `run`
  Executor executor_;
  std::vector<Address> results_;

  Binding binding_;
  Sizes capacities_;
  std::optional<Sizes> sizes_;  // for the binding, until that changes
  bool can_repeat_ = false;     // whether launching the last run again is all that there is to do

  std::shared_ptr<Run> last_;
  std::vector<Given> last_inputs_;
  std::variant<std::monostate, Sizes, Error> outcome_;  // of the last run, once it was asked for
};

}  // namespace glassrt
