// A context's runs on host memory.
#include "runtime/context.h"

namespace glassrt {

// Gives each input and output a place in `host_copies_`, and copies the inputs there.
Binding Context::upload(const std::vector<Given>& inputs, const void* const* data,
                        const Sizes& sizes) {
  Binding binding{inputs, {}};
  int64_t end = 0;
  for (int i = 0; i < std::ssize(binding_.addresses); i++) {
    binding.addresses.push_back(end);
    end = plus(end, aligned(is_input(i) ? given_bytes(i) : plan_.room_for(i, sizes)));
  }
  const Address base = host_copies_.reserve(end);
  for (Address& address : binding.addresses) address += base;
  for (size_t i = 0; i < inputs.size(); i++) {
    executor_.stream.upload(binding.addresses[i], data[i], given_bytes(i));
    binding.inputs[i].values.reset();
  }
  return binding;
}

void Context::run(const void* const* data) {
  std::vector<Given> inputs = binding_.inputs;
  for (size_t i = 0; i < inputs.size(); i++) {
    const TensorSpec& own = plan_.signature.tensors[i];
    const int64_t bytes = given_bytes(i);
    require(data != nullptr && (data[i] != nullptr || bytes == 0), "\"", own.name,
            "\" has no data");
    if (own.holds_sizes) inputs[i].values.emplace(static_cast<const char*>(data[i]), bytes);
  }
  const Current current(engine_->gpu);
  executor_.last_run.wait();
  results_.clear();
  const bool was_in_use = executor_.state.in_use;
  try {
    while (!run_once(inputs, data)) continue;
  } catch (const Error& error) {
    // A first run that fails settles no shapes.
    if (error.status == GLASSRT_ERROR_INPUT) executor_.state.in_use = was_in_use;
    throw;
  }
}

// False if it has to be repeated, with the room that it has made.
bool Context::run_once(const std::vector<Given>& inputs, const void* const* data) {
  const Sizes sizes = solve(inputs);
  const Binding binding = upload(inputs, data, sizes);
  try {
    queue(sizes, binding, executor_.stream.handle, true);
  } catch (const OutOfRoom& shortage) {
    grow(shortage);
    return false;
  }
  can_repeat_ = false;
  synchronize(executor_.stream.handle);
  executor_.last_run.ended();
  find_outcome();
  if (const Error* error = std::get_if<Error>(&outcome_)) {
    if (error->status != GLASSRT_ERROR_ROOM) throw Error(*error);
    executor_.take_back_run();
    return false;
  }
  results_ = binding.addresses;
  return true;
}

void Context::read(int tensor, void* target, int64_t bytes) {
  require(!results_.empty(), "only the outputs of glassrt_context_run can be read");
  const int64_t needed = times(product(result_shape(tensor)), spec(tensor).dtype->bytes());
  require(bytes >= needed && (target != nullptr || needed == 0), "\"", spec(tensor).name,
          "\" needs ", needed, " bytes, not ", target != nullptr ? bytes : 0);
  const Current current(engine_->gpu);
  download(target, results_[tensor], needed, executor_.stream.handle);
}

}  // namespace glassrt
