#include "runtime/executor.h"

#include <algorithm>
#include <random>

#include "support/advice.h"

namespace glassrt {
namespace {

constexpr size_t kMostRuns = 64;
constexpr int64_t kLargestEagerArena = 1 << 30, kLargestSpareArena = 128 << 20;
constexpr Address kKernelAlignment = 16;
constexpr unsigned kPortable = 1;
// The seed of the nodes that have none, what is added to that of the others, and the runs so far.
using GeneratorWords = std::array<uint64_t, 3>;

// Memsets keep nothing of ours alive, so a caller's capture can hold them too.
void add_writes_of(const std::string& bytes, Address target, const char* name, Commands& commands) {
  commands.push_back({Fill{target, std::ssize(bytes)}, name});
  for (size_t start = 0, end = 0; start < bytes.size(); start = end) {
    end = std::min(bytes.size(), bytes.find_first_not_of(bytes[start], start));
    const Fill fill{target + start, narrow(end - start), static_cast<uint8_t>(bytes[start])};
    if (fill.value != 0) commands.push_back({fill, name});
  }
}

}  // namespace

Executor::Executor(const Engine& engine, uint32_t flags)
    : stream(engine.gpu),
      last_run(engine.gpu, !engine.plan.device_dims.empty()),
      state(engine.plan, engine.gpu, stream, last_run),
      engine_(engine),
      plan_(engine.plan),
      uses_graphs_((flags & GLASSRT_NO_GRAPHS) == 0),
      arena_(engine.gpu),
      staging_(engine.gpu),
      words_bytes_(aligned(8 * plan_.state_words())),
      resettable_bytes_(words_bytes_ + plan_.counter_bytes()),
      bookkeeping_(engine.gpu, resettable_bytes_ + 2 * kAlignment),
      generator_(bookkeeping_.address + resettable_bytes_ + kAlignment) {
  stream.zero(bookkeeping_.address, resettable_bytes_ + 2 * kAlignment);
  if (plan_.signature.is_random) {
    std::random_device entropy;
    const GeneratorWords words = {uint64_t{entropy()} << 32 | entropy(), 0, 0};
    stream.upload(generator_, words.data(), sizeof words);
  }
  if ((flags & GLASSRT_REPORT_EARLIER_FAULTS) != 0 && !plan_.faults.empty()) {
    void* word = nullptr;
    check(cu.MemHostAlloc(&word, sizeof *alarm_, kPortable), "allocating pinned memory");
    pinned_ = Held(engine.gpu, [word] { cu.MemFreeHost(word); });
    alarm_ = static_cast<int32_t*>(word);
    *alarm_ = 0;
  }
  // So that the first run allocates nothing, and a larger shape seldom does.
  reserve_ahead(Sizes::typical(plan_.atoms), kLargestEagerArena);
  reserve_ahead(Sizes::largest(plan_.atoms), kLargestSpareArena);
  for (const Plugin& plugin : engine.plugins) plugins_.emplace_back(plugin);
}

Executor::~Executor() {
  bookkeeping_ = {};  // first, because freeing it waits for the work in flight
  const Held in_the_context(engine_.gpu, [this] { plugins_.clear(); });
}

void Executor::reserve_ahead(const Sizes& sizes, int64_t most_bytes) {
  size_t spare = 0, total = 0;
  check(cu.MemGetInfo(&spare, &total), "asking for free memory");
  try {
    check_memory_limit(sizes);
    const int64_t bytes = plan_.arena_layout(sizes).bytes;
    if (bytes <= std::min(most_bytes, narrow(spare / 4))) arena_.reserve(bytes);
  } catch (const Error&) {  // a run at those sizes will say what is wrong
  }
}

void Executor::check_memory_limit(const Sizes& sizes) const {
  if (engine_.memory_limit == 0) return;
  const int64_t needed = plus(engine_.weight_bytes, engine_.context_bytes(sizes));
  if (needed > engine_.memory_limit) {
    fail(GLASSRT_ERROR_NEEDS_PYTHON, "these shapes need ", needed, " bytes, and the engine's ",
         "memory limit is ", engine_.memory_limit, ". Only Python streams tensors through the ",
         "GPU: ", advice::kRunInPython);
  }
}

std::vector<Address> Executor::staging_addresses(const Sizes& sizes) {
  std::vector<Address> addresses;
  int64_t end = 0;
  for (size_t i = 0; i < plan_.signature.tensors.size(); i++) {
    addresses.push_back(end);
    end = plus(end, aligned(plan_.room_for(i, sizes)));
  }
  const Address base = staging_.reserve(end);
  for (Address& address : addresses) address += base;
  return addresses;
}

std::vector<Address> Executor::buffer_addresses(const Sizes& sizes,
                                                const std::vector<Address>& tensors) {
  const ArenaLayout layout = plan_.arena_layout(sizes);
  const Address arena = arena_.reserve(layout.bytes), words = bookkeeping_.address;
  const auto address_of = [&](size_t number) -> Address {
    const int64_t position = plan_.buffers[number].position;
    switch (plan_.buffers[number].place) {
      case Buffer::arena: return arena + layout.offsets[number];
      case Buffer::weight: return engine_.weights[position];
      case Buffer::input: return tensors[position];
      case Buffer::output: return tensors[plan_.signature.input_count + position];
      case Buffer::state: return words + 8 * position;
      case Buffer::kept: return state.address(position);
      case Buffer::counters: return words + words_bytes_ + kCounterSetBytes * position;
      case Buffer::generator: return generator_;
      default:
        return alarm_ != nullptr ? reinterpret_cast<Address>(alarm_) : words + resettable_bytes_;
    }
  };
  std::vector<Address> addresses(plan_.buffers.size());
  for (size_t number = 0; number < addresses.size(); number++)
    addresses[number] = address_of(number);
  return addresses;
}

bool Executor::needs_staging(size_t tensor, const Sizes& sizes, const Binding& binding) const {
  const Address start = binding.addresses[tensor], end = start + plan_.room_for(tensor, sizes);
  const size_t inputs = plan_.signature.input_count;
  require(start != 0 || start == end, quote(plan_.signature.tensors[tensor].name),
          " has no address");
  for (size_t i = 0; i < inputs && tensor >= inputs; i++) {
    const Address other = binding.addresses[i];
    if (!binding.inputs[i].values && start < other + plan_.room_for(i, sizes) && other < end) {
      return true;
    }
  }
  return start % kKernelAlignment != 0;
}

// A step with no work has no command, and so resets nothing.
bool Executor::resets_its_status(const Commands& commands) const {
  const auto leads = [&](size_t i) { return commands[i].name == plan_.steps[i].name.c_str(); };
  return plan_.resets_status && commands.size() > 1 && plan_.steps.size() > 1 && leads(0) &&
         leads(1);
}

// Arrays that kernels cannot use as they are go through the engine's own buffers.
Commands Executor::commands_for(const Sizes& sizes, const Binding& binding) {
  check_memory_limit(sizes);
  const std::vector<TensorSpec>& specs = plan_.signature.tensors;
  const size_t inputs = plan_.signature.input_count;
  std::vector<Address> addresses = binding.addresses, staged;
  Commands before, after;
  for (size_t i = 0; i < specs.size(); i++) {
    const bool has_values = i < inputs && binding.inputs[i].values;
    if (!has_values && !needs_staging(i, sizes, binding)) continue;
    if (staged.empty()) staged = staging_addresses(sizes);
    const Address own = addresses[i] = staged[i], theirs = binding.addresses[i];
    const int64_t bytes = plan_.room_for(i, sizes);
    if (i >= inputs) after.push_back({Copy{theirs, own, bytes}, specs[i].name.c_str()});
    if (i < inputs && !has_values)
      before.push_back({Copy{own, theirs, bytes}, specs[i].name.c_str()});
  }
  auto [commands, uses] =
      lower(engine_, sizes, buffer_addresses(sizes, addresses), bookkeeping_.address, plugins_);
  for (size_t i = 0; i < inputs; i++) {
    const std::optional<std::string>& values = binding.inputs[i].values;
    if (values && specs[i].buffer >= 0 && uses[specs[i].buffer]) {
      add_writes_of(*values, addresses[i], specs[i].name.c_str(), before);
    }
  }
  // A fault that nobody asked about must not stay set.
  if (!plan_.faults.empty() && !resets_its_status(commands)) {
    before.push_back({Fill{bookkeeping_.address, resettable_bytes_}, "clear faults"});
  }
  for (Commands* later : {&commands, &after}) {
    std::move(later->begin(), later->end(), std::back_inserter(before));
  }
  return before;
}

std::shared_ptr<Run> Executor::prepare(const Sizes& sizes, const Binding& binding) {
  std::vector<int64_t> key = sizes.key();
  key.insert(key.end(), binding.addresses.begin(), binding.addresses.end());
  for (const Given& input : binding.inputs) {
    key.push_back(input.values ? std::ssize(*input.values) : -1);
    if (input.values) key.insert(key.end(), input.values->begin(), input.values->end());
  }
  if (const auto found = runs_.find(key); found != runs_.end()) {
    found->second->last_use = ++clock_;
    return found->second;
  }
  // A graph takes milliseconds to make. Once many have been made, a run has to come back for one.
  const bool is_full = runs_.size() >= kMostRuns;
  auto run = std::make_shared<Run>(Run{sizes, commands_for(sizes, binding), std::nullopt,
                                       !is_full || plan_.has_blocks(), ++clock_});
  if (is_full) {
    runs_.erase(std::min_element(runs_.begin(), runs_.end(), [](const auto& a, const auto& b) {
      return a.second->last_use < b.second->last_use;
    }));
  }
  return runs_[key] = run;
}

bool Executor::launch_if_simple(const Run& run, Handle target) {
  Handle graph = run.replay ? run.replay->only_graph() : nullptr;
  int capturing = 0;
  if (graph == nullptr || !engine_.gpu.is_current() || (alarm_ != nullptr && *alarm_ != 0) ||
      cu.StreamIsCapturing(target, &capturing) != 0 || capturing != 0) {
    return false;
  }
  check(cu.GraphLaunch(graph, target), "launching a CUDA graph");
  last_run.queued_on(target);
  return true;
}

void Executor::launch(Run& run, Handle target) {
  // A graph cannot be launched into a capture, so there the caller's graph gets the steps.
  if (is_capturing(target)) {
    last_run.captured();
    return emit_to_stream(engine_.gpu, run.commands, target);
  }
  if (uses_graphs_ && run.deserves_a_graph && !run.replay)
    run.replay.emplace(engine_.gpu, run.commands);
  run.deserves_a_graph = true;
  try {
    run.replay ? run.replay->launch(target) : emit_to_stream(engine_.gpu, run.commands, target);
  } catch (...) {
    last_run.queued_on(target);  // a part of it is
    throw;
  }
  last_run.queued_on(target);
}

const Fault* Executor::fault_of(int64_t status) const {
  if (status == 0) return nullptr;
  if (status > kFirstFault || status <= kFirstFault - std::ssize(plan_.faults)) {
    fail(GLASSRT_ERROR_DEVICE, "a kernel reported the unknown status ", status);
  }
  return &plan_.faults[kFirstFault - status];
}

std::pair<Sizes, const Fault*> Executor::outcome(const Run& run) {
  last_run.wait();
  Sizes sizes = run.sizes;
  if (plan_.faults.empty() && plan_.device_dims.empty()) return {sizes, nullptr};
  Shape words(plan_.state_words());
  download(words.data(), bookkeeping_.address, 8 * plan_.state_words(), stream.handle);
  for (size_t i = 0; i < plan_.device_dims.size(); i++)
    sizes.set(plan_.device_dims[i], words[1 + i]);
  sizes.derive();
  const int64_t status = plan_.resets_status ? std::max(words[0], words[kEarlyStatus]) : words[0];
  if (status != 0) {
    stream.zero(bookkeeping_.address, resettable_bytes_);
    take_alarm();
  }
  return {sizes, fault_of(status)};
}

const Fault* Executor::take_alarm() {
  const int32_t status = alarm_ != nullptr ? *alarm_ : 0;
  if (status != 0) *alarm_ = 0;
  return fault_of(status);
}

void Executor::seed(uint64_t seed) {
  const GeneratorWords words = {seed, seed, 0};
  last_run.wait();
  stream.upload(generator_, words.data(), sizeof words);
}

void Executor::take_back_run() {
  if (!plan_.signature.is_random) return;
  GeneratorWords words = {};
  download(words.data(), generator_, sizeof words, stream.handle);
  words[2]--;
  stream.upload(generator_, words.data(), sizeof words);
}

}  // namespace glassrt
