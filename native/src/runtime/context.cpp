#include "runtime/context.h"

#include <algorithm>

namespace glassrt {
namespace {

constexpr Int kLargestCapacity = Int{1} << 36;
constexpr std::string_view kStateDoesNotFit = "the state is full, or its length does not suit";
constexpr std::string_view kMadeRoom =
    ", more than it had room for. The context has made room: ask for the outputs' bytes, and "
    "enqueue again.";

}  // namespace

Context::Context(std::shared_ptr<const Engine> engine, uint32_t flags)
    : engine_(std::move(engine)),
      plan_(engine_->plan),
      host_copies_(engine_->gpu),
      executor_(*engine_, flags),
      capacities_(plan_.atoms) {
  binding_.addresses.resize(plan_.signature.tensors.size());
  binding_.inputs.resize(plan_.signature.input_count);
  for (size_t i = 0; i < binding_.inputs.size(); i++) {
    const Dims& dims = plan_.signature.tensors[i].shape;
    if (std::all_of(dims.begin(), dims.end(), [](const Dim& dim) { return dim.is_fixed(); })) {
      binding_.inputs[i].shape = capacities_.shape(dims);
    }
  }
  for (int i = 0; i < std::ssize(plan_.atoms); i++) {
    if (plan_.atoms[i].source == Atom::capacity) capacities_.set(i, plan_.atoms[i].hint);
  }
}

const TensorSpec& Context::spec(int tensor) const {
  require(static_cast<size_t>(tensor) < binding_.addresses.size(), "there is no tensor ", tensor);
  return plan_.signature.tensors[tensor];
}

const TensorSpec& Context::input_spec(int tensor) const {
  require(is_input(tensor), "\"", spec(tensor).name, "\" is not an input");
  return spec(tensor);
}

int64_t Context::given_bytes(size_t input) const {
  const TensorSpec& own = plan_.signature.tensors[input];
  const std::optional<Shape>& shape = binding_.inputs[input].shape;
  if (!shape) fail(GLASSRT_ERROR_INPUT, "input ", quote(own.name), " has no shape yet");
  return times(product(*shape), own.dtype->bytes());
}

void Context::set_shape(int tensor, const GlassRTShape& shape) {
  const TensorSpec& own = input_spec(tensor);
  require(0 <= shape.rank && shape.rank <= GLASSRT_MAX_RANK, "no shape has ", shape.rank, " axes");
  Shape sizes(shape.dims, shape.dims + shape.rank);
  Given& given = binding_.inputs[tensor];
  if (given.shape == sizes) return;
  check_profile(plan_.atoms, own, sizes);
  given = {std::move(sizes), std::nullopt};
  sizes_.reset(), can_repeat_ = false;
}

void Context::set_address(int tensor, Address address) {
  spec(tensor);
  if (std::exchange(binding_.addresses[tensor], address) != address) can_repeat_ = false;
}

void Context::set_values(int tensor, const void* values) {
  const TensorSpec& own = input_spec(tensor);
  require(own.holds_sizes, "\"", own.name, "\" holds no sizes, so it needs an address on the GPU");
  std::optional<std::string> copied;
  if (values != nullptr) copied.emplace(static_cast<const char*>(values), given_bytes(tensor));
  if (copied == binding_.inputs[tensor].values) return;
  binding_.inputs[tensor].values = std::move(copied);
  sizes_.reset(), can_repeat_ = false;
}

Sizes Context::solve(const std::vector<Given>& inputs) const {
  Sizes sizes = capacities_;
  plan_.signature.solve(plan_.atoms, inputs, sizes);
  return sizes;
}

bool Context::sizes_lie_on_the_gpu() const {
  for (size_t i = 0; i < binding_.inputs.size(); i++) {
    if (plan_.signature.tensors[i].holds_sizes && !binding_.inputs[i].values) return true;
  }
  return false;
}

// With no stream, the caller may be writing an input that holds sizes on any.
const Sizes& Context::current_sizes(std::optional<Handle> stream) {
  if (!sizes_lie_on_the_gpu()) return sizes_ ? *sizes_ : sizes_.emplace(solve(binding_.inputs));
  const Current current(engine_->gpu);
  std::vector<Given> inputs = binding_.inputs;
  for (size_t i = 0; i < inputs.size(); i++) {
    const TensorSpec& own = plan_.signature.tensors[i];
    if (!own.holds_sizes || inputs[i].values || binding_.addresses[i] == 0) continue;
    require(!stream || !is_capturing(*stream), "the elements of \"", own.name,
            "\" are sizes, which cannot be read during a capture; set its values");
    if (!stream) engine_->gpu.wait_for_all_streams();
    std::string& values = inputs[i].values.emplace(given_bytes(i), '\0');
    download(values.data(), binding_.addresses[i], std::ssize(values),
             stream.value_or(executor_.stream.handle));
  }
  return sizes_.emplace(solve(inputs));
}

Shape Context::shape(int tensor) {
  const TensorSpec& own = spec(tensor);
  if (is_input(tensor)) {
    const GlassRTShape& known = engine_->tensors[tensor].shape;
    return binding_.inputs[tensor].shape.value_or(Shape(known.dims, known.dims + known.rank));
  }
  const Sizes& sizes = current_sizes(std::nullopt);
  Shape shape;
  for (const Dim& dim : own.shape) {
    shape.push_back(plan_.atoms.on_device(dim) ? -1 : std::max<int64_t>(sizes(dim), 0));
  }
  return shape;
}

int64_t Context::bytes(int tensor) {
  spec(tensor);
  return is_input(tensor) ? given_bytes(tensor)
                          : plan_.room_for(tensor, current_sizes(std::nullopt));
}

// An input that grows with the state is stored at its largest. It is copied outside the graph, so
// that stays valid. Gives whether one is shorter than that, which the device cannot check.
bool Context::stage_growing_inputs(const Sizes& sizes, Binding& binding, Commands& copies) {
  bool is_short = false;
  for (size_t i = 0; i < binding.inputs.size() && engine_->strided_copy; i++) {
    const TensorSpec& own = plan_.signature.tensors[i];
    if (!own.on_device) continue;
    const Shape room = sizes.at_most().shape(own.shape), given = binding.inputs[i].shape.value();
    expect(times(product(room), own.dtype->bytes()) == plan_.room_for(i, sizes), "the room for \"",
           own.name, "\" is not what its shape needs");
    if (given == room) continue;
    is_short =
        is_short || !std::equal(given.begin(), given.end(), room.begin(), std::greater_equal());
    require(binding.addresses[i] != 0 || product(given) == 0, "\"", own.name, "\" has no address");
    const Address staged = executor_.staging_addresses(sizes)[i];
    auto copy = corner_copy(*engine_->strided_copy, staged, room, binding.addresses[i], given,
                            own.dtype->bytes());
    if (copy) copies.push_back({std::move(*copy), own.name.c_str()});
    binding.addresses[i] = staged;
  }
  return is_short;
}

// The device checks that a run fits the state. If it `admits`, the host does so first.
void Context::queue(const Sizes& sizes, Binding binding, Handle stream, bool admits) {
  can_repeat_ = false;
  Commands copies;
  std::optional<Shape> lengths;
  if (!plan_.signature.state.empty()) {
    executor_.state.settle(sizes);
    admits = stage_growing_inputs(sizes, binding, copies) || admits;
    require((copies.empty() && !admits) || !is_capturing(stream), "an input grows with the state, ",
            "so for a graph that is replayed it must be as long as the state can get");
    if (admits) lengths = executor_.state.admit(sizes, binding.inputs);
  }
  const std::shared_ptr<Run> run = executor_.prepare(sizes, binding);
  last_ = run, last_inputs_ = std::move(binding.inputs), outcome_ = {};
  executor_.state.ran(std::nullopt);
  emit_to_stream(engine_->gpu, copies, stream);
  executor_.launch(*run, stream);
  executor_.state.ran(std::move(lengths));
  can_repeat_ = copies.empty() && !admits && !sizes_lie_on_the_gpu();
}

void Context::enqueue(Handle stream) {
  if (can_repeat_ && executor_.launch_if_simple(*last_, stream)) {
    outcome_ = {};
    return executor_.state.ran(std::nullopt);
  }
  const Current current(engine_->gpu);
  if (const Fault* fault = executor_.take_alarm(); fault != nullptr && fault->capacity < 0) {
    executor_.state.forget_lengths();
    try {
      fail_with(*fault);
    } catch (const Error& error) {
      fail(error.status, "the outputs of a run that was queued earlier are wrong: ", error.what());
    }
  }
  results_.clear();
  try {
    queue(current_sizes(stream), binding_, stream, false);
  } catch (const OutOfRoom& shortage) {
    grow(shortage);
    const auto grows_too = [](const GlassRTTensorInfo& x) { return x.data_decides_shape != 0; };
    if (std::none_of(engine_->tensors.begin(), engine_->tensors.end(), grows_too)) {
      return enqueue(stream);
    }
    fail(GLASSRT_ERROR_ROOM, "the state reached ", shortage.needed, kMadeRoom);
  }
}

// A graph that the caller captured keeps the room that it had, so it may ask again.
void Context::grow(const OutOfRoom& shortage) {
  require(shortage.needed <= kLargestCapacity, "the data asks for a dim of ", shortage.needed);
  const Dim room{0, {{1, {shortage.capacity}}}};
  expect(plan_.atoms[shortage.capacity].source == Atom::capacity, "a run grew what is no capacity");
  if (shortage.needed <= capacities_.exact(room)) {
    expect(executor_.last_run.is_captured(), "a run asked for room that it has already");
    fail(GLASSRT_ERROR_INPUT, "a graph that you captured has too little room; capture it again");
  }
  Int enough = 1;
  while (enough < shortage.needed) enough *= 2;
  capacities_.set(shortage.capacity, enough);
  sizes_.reset(), can_repeat_ = false;
}

void Context::fail_with(const Fault& fault) const {
  if (fault.is_overflow) {
    fail(GLASSRT_ERROR_NEEDS_PYTHON, fault.message, ". Only the compiler can widen it: ",
         "glassrt build MODEL.onnx -o ENGINE, with --samples like these inputs, with ",
         "--node-precision NODE=fp32, or with --precision bf16");
  }
  plan_.signature.fail_check(fault.message);
}

void Context::find_outcome() {
  auto [sizes, fault] = executor_.outcome(*last_);
  if (fault == nullptr) {
    outcome_ = std::move(sizes);
    return;
  }
  executor_.state.forget_lengths();
  try {
    try {
      if (fault->capacity >= 0) throw OutOfRoom(fault->capacity, sizes.exact(fault->needed));
      if (fault->message.find(kStateDoesNotFit) != std::string::npos) {
        executor_.state.admit(last_->sizes,
                              last_inputs_);  // the host can tell more than the kernel
      }
      fail_with(*fault);
    } catch (const OutOfRoom& shortage) {
      grow(shortage);
      fail(GLASSRT_ERROR_ROOM, "a size that the data decides reached ", shortage.needed, kMadeRoom);
    }
  } catch (const Error& error) {
    outcome_ = error;
  }
}

const Sizes& Context::wait() {
  require(last_ != nullptr, "nothing has been run yet");
  if (outcome_.index() == 0 || executor_.last_run.is_captured()) {
    const Current current(engine_->gpu);
    executor_.last_run.expect_waits();
    find_outcome();
  }
  if (const Error* error = std::get_if<Error>(&outcome_)) throw Error(*error);
  return std::get<Sizes>(outcome_);
}

Shape Context::result_shape(int tensor) {
  const TensorSpec& own = spec(tensor);
  require(!is_input(tensor), "\"", own.name, "\" is not an output");
  const Shape full = wait().shape(own.shape);
  Shape shape;
  for (int64_t axis = 0; axis < std::ssize(full); axis++) {
    if (full[axis] != 1 || !std::count(own.squeezed.begin(), own.squeezed.end(), axis)) {
      shape.push_back(full[axis]);
    }
  }
  return shape;
}

}  // namespace glassrt
