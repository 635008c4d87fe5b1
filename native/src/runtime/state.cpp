#include "runtime/state.h"

#include <cstring>

#include "runtime/engine.h"

namespace glassrt {

KeptState::KeptState(const Plan& plan, const Gpu& gpu, const Stream& stream, LastRun& last_run)
    : signature_(plan.signature),
      stream_(stream),
      last_run_(last_run),
      arena_(gpu),
      lengths_(Shape(plan.signature.lengths.size())) {}

int64_t KeptState::bytes_of(const std::vector<Shape>& shapes, size_t slot) const {
  const bool is_tensor = slot < signature_.state.size();
  return times(product(shapes[slot]), is_tensor ? signature_.state[slot].dtype->bytes() : 8);
}

int64_t KeptState::total_bytes(const std::vector<Shape>& shapes) const {
  int64_t total = 0;
  for (size_t slot = 0; slot < shapes.size(); slot++) {
    total = plus(total, aligned(bytes_of(shapes, slot)));
  }
  return total;
}

// As zeros, and from the last slot up, so that the lengths never move.
void KeptState::lay_out(const std::vector<Shape>& shapes) {
  Address next = arena_.reserve(total_bytes(shapes));
  stream_.zero(next, total_bytes(shapes));
  addresses_.resize(shapes.size());
  for (size_t slot = shapes.size(); slot-- > 0;) {
    addresses_[slot] = next;
    next += aligned(bytes_of(shapes, slot));
  }
  shapes_ = shapes;
}

void KeptState::reset() {
  last_run_.wait();
  if (!shapes_.empty()) lay_out(shapes_);
  in_use = false;
  lengths_ = Shape(signature_.lengths.size());
}

void KeptState::settle(const Sizes& sizes) {
  std::vector<Shape> shapes;
  for (const StateTensor& tensor : signature_.state) shapes.push_back(sizes.shape(tensor.shape));
  shapes.resize(shapes.size() + signature_.lengths.size());
  if (shapes == shapes_) return;
  require(!in_use || !last_run_.is_captured(), "this run needs the state in another shape than a ",
          "graph that you captured does; give it a context of its own");
  if (in_use) return move_to(shapes);
  if (!shapes_.empty()) last_run_.wait();
  lay_out(shapes);
  lengths_ = Shape(signature_.lengths.size());
}

void KeptState::move_to(const std::vector<Shape>& shapes) {
  for (size_t i = 0; i < signature_.state.size(); i++) {
    const StateTensor& tensor = signature_.state[i];
    Shape grown = shapes_[i];
    if (tensor.axis >= 0) grown[tensor.axis] = std::max(grown[tensor.axis], shapes[i][tensor.axis]);
    require(grown == shapes[i], "the state ", quote(tensor.name), " has the shape ", shapes_[i],
            ", but these inputs need ", shapes[i], "; reset the state first");
  }
  last_run_.wait();
  arena_.reserve(total_bytes(shapes));  // first, since a lack of memory must not cost the state
  std::vector<Array> grown;
  for (size_t slot = 0; slot < shapes.size(); slot++) {
    const bool is_tensor = slot < signature_.state.size();
    const DType dtype = is_tensor ? signature_.state[slot].dtype : dtype_named("int64");
    const Array old = Array::allocate(dtype, shapes_[slot]);
    download(old.data, addresses_[slot], old.bytes(), stream_.handle);
    const Array& added = grown.emplace_back(Array::allocate(dtype, shapes[slot]));
    std::memset(added.data, 0, added.bytes());
    added.box(Shape(old.shape.size()), old.shape).assign(old);
  }
  lay_out(shapes);
  for (size_t slot = 0; slot < shapes.size(); slot++) {
    stream_.upload(addresses_[slot], grown[slot].data, grown[slot].bytes());
  }
}

const Shape& KeptState::lengths() {
  if (lengths_ && !last_run_.is_captured()) return *lengths_;
  last_run_.wait();
  Shape found(signature_.lengths.size());
  for (size_t i = 0; i < found.size(); i++) {
    download(&found[i], addresses_[signature_.state.size() + i], 8, stream_.handle);
  }
  return lengths_.emplace(std::move(found));
}

std::optional<Shape> KeptState::admit(const Sizes& sizes, const std::vector<Given>& inputs) {
  try {
    return lengths_after(sizes, inputs);
  } catch (const Error&) {
    lengths_.reset();  // a launch that was counted may have failed
    return lengths_after(sizes, inputs);
  }
}

std::optional<Shape> KeptState::lengths_after(Sizes sizes, const std::vector<Given>& inputs) {
  const Shape before = lengths();
  for (size_t i = 0; i < before.size(); i++) sizes.set(signature_.lengths[i].symbol, before[i]);
  sizes.derive();
  Shape after;
  for (int i = 0; i < std::ssize(before); i++) {
    const StateLength& length = signature_.lengths[i];
    if (!sizes.find(length.after)) continue;
    after.push_back(sizes(length.after));
    if (after.back() <= sizes(length.room)) continue;
    if (const std::optional<int> capacity = length.room.atom())
      throw OutOfRoom(*capacity, after.back());
    std::string name;
    for (const StateTensor& tensor : signature_.state) {
      if (tensor.length == i && name.empty()) name = tensor.name;
    }
    fail(GLASSRT_ERROR_INPUT, "the state is full: ", quote(name), " has the length ", before[i],
         ", and this run would make that ", after.back(), ", but the profile's maximum is ",
         sizes(length.room), ". The state is unchanged; reset it, or build with larger shapes.");
  }
  for (size_t i = 0; i < inputs.size(); i++) {
    const TensorSpec& spec = signature_.tensors[i];
    if (!spec.on_device) continue;
    const Shape needed = sizes.shape(spec.shape);
    const Shape& given = inputs[i].shape.value();
    for (size_t axis = 0; axis < needed.size(); axis++) {
      require(given[axis] >= needed[axis], "input \"", spec.name, "\" has shape ", given,
              ", but the state's lengths are ", before, ", so this run needs at least ", needed);
    }
  }
  for (const StateCondition& condition : signature_.conditions) {
    require(sizes.exact(condition.holds) != 0, condition.message,
            ", where the state's lengths are ", before);
  }
  return after.size() == before.size() ? std::optional(after) : std::nullopt;
}

void KeptState::ran(std::optional<Shape> lengths) {
  in_use = true;
  lengths_ = std::move(lengths);
}

GlassRTStateInfo KeptState::info(size_t position) {
  const StateTensor& tensor = signature_.state[position];
  GlassRTStateInfo found = {tensor.name.c_str(), tensor.dtype->code, {}, {}, nullptr};
  if (shapes_.empty()) return found;
  last_run_.wait();
  lengths_.reset();
  found.room = found.shape = as_c_shape(shapes_[position]);
  if (tensor.axis >= 0) found.shape.dims[tensor.axis] = lengths()[tensor.length];
  found.address = reinterpret_cast<void*>(addresses_[position]);
  return found;
}

}  // namespace glassrt
