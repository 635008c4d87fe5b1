#include "runtime/lowering.h"

#include <algorithm>
#include <cstring>
#include <set>

namespace glassrt {
namespace {

constexpr Triple kLargestGrid = {INT32_MAX, 65535, 65535};

template <class Real>
uint64_t bits_of(Real number) {
  uint64_t bits = 0;
  std::memcpy(&bits, &number, sizeof number);
  return bits;
}

// A generated kernel has guards for this, but a plugin's has none.
void check_range(const Step& step, const std::string& kind, Int value) {
  const long bits = std::strtol(kind.c_str() + 1, nullptr, 10);
  if ((kind[0] != 'i' && kind[0] != 'u') || bits < 1 || bits > 64) return;
  const Int lowest = kind[0] == 'i' ? -(Int{1} << (bits - 1)) : 0;
  require(lowest <= value && value < lowest + (Int{1} << bits), "step ", quote(step.name),
          " would pass ", value, " to a kernel that takes ", kind,
          " there; declare that parameter as tl.int64, or as long long");
}

class Lowering {
 public:
  Lowering(const Engine& engine, const Sizes& sizes, const std::vector<Address>& addresses,
           Address status, std::deque<PluginInstance>& plugins)
      : uses(addresses.size()),
        engine_(engine),
        sizes_(sizes),
        addresses_(addresses),
        status_(status),
        plugins_(plugins) {}

  Commands convert(const std::vector<Step>& steps) {
    Commands commands;
    std::vector<std::set<int>> ends;  // what a wait for each step is a wait for
    bool alone = false;               // a step with no commands leaves that to the next
    for (const Step& step : steps) {
      const size_t first = commands.size();
      add_commands(step, commands);
      alone = alone || !step.waits;
      std::set<int> waits;
      for (const int other : step.waits.value_or(std::vector<int>())) {
        waits.insert(ends[other].begin(), ends[other].end());
      }
      for (size_t i = first; i < commands.size(); i++) {
        commands[i].id = static_cast<int>(i);
        if (!alone) commands[i].waits.emplace(waits.begin(), waits.end());
        waits = {commands[i].id};
      }
      ends.push_back(std::move(waits));
      alone = alone && commands.size() == first;
    }
    return commands;
  }

  std::vector<bool> uses;

 private:
  Address address_of(int buffer) {
    uses[buffer] = true;
    return addresses_[buffer];
  }

  int64_t bytes_of(int buffer) const { return engine_.plan.buffers[buffer].bytes(sizes_); }

  void add_commands(const Step& step, Commands& commands) {
    const char* name = step.name.c_str();
    if (step.kind == Step::copy) {
      const int source = step.reads[0];
      commands.push_back(
          {Copy{address_of(step.writes[0]), address_of(source), bytes_of(source)}, name});
    } else if (step.kind != Step::kernel) {
      Handle set_condition = engine_.set_condition ? engine_.set_condition->function : nullptr;
      Conditional made{
          step.kind == Step::loop, address_of(step.condition), status_, set_condition, {}};
      for (const std::vector<Step>& block : step.blocks) made.blocks.push_back(convert(block));
      commands.push_back({std::move(made), name});
    } else if (!step.is_plugin || writes_something(step)) {
      for (const Launch& launch : variant_for(step).launches) {
        if (launch.host_code >= 0) {
          commands.push_back({host_call(launch), name});
        } else if (product(sizes_.shape(launch.grid)) > 0) {
          commands.push_back({kernel_call(step, launch), name});
        }
      }
    }
  }

  bool writes_something(const Step& step) const {
    return std::any_of(step.writes.begin(), step.writes.end(),
                       [&](int x) { return bytes_of(x) > 0; });
  }

  const Variant& variant_for(const Step& step) const {
    const auto holds = [&](const Dim& dim) { return sizes_.exact(dim) >= 0; };
    return *std::find_if(step.variants.begin(), step.variants.end(), [&](const Variant& variant) {
      return std::all_of(variant.guard.begin(), variant.guard.end(), holds);
    });
  }

  Placed placed(const Argument& x) {
    if (x.kind == Argument::null) return {};
    const DType dtype = engine_.plan.buffers[x.buffer].dtype;
    return {address_of(x.buffer) + times(sizes_(x.value), dtype->bytes()), dtype,
            sizes_.shape(x.sizes), sizes_(x.strides)};
  }

  CallHost host_call(const Launch& launch) {
    std::vector<Placed> operands;
    for (const Argument& x : launch.arguments) operands.push_back(placed(x));
    PluginInstance* plugin = &plugins_[launch.host_code];
    return {[plugin, operands](Handle stream) { plugin->enqueue(operands, stream); },
            launch.capturable};
  }

  Triple triple(const Step& step, const Dims& dims, const char* what) const {
    const Shape sizes = sizes_(dims);
    Triple result = {1, 1, 1};
    for (size_t axis = 0; axis < sizes.size(); axis++) {
      require(0 < sizes[axis] && sizes[axis] <= kLargestGrid[axis], "step \"", step.name,
              "\" has the ", what, " ", sizes, ", more than CUDA allows");
      result[axis] = sizes[axis];
    }
    return result;
  }

  uint64_t word(const Step& step, const std::string& kind, const Argument& x) {
    if (x.kind == Argument::address) return address_of(x.buffer);
    if (x.kind == Argument::null) return 0;
    if (kind == "fp32" || kind == "fp64") {
      const bool is_real = x.kind == Argument::real;
      const double number = is_real ? x.number : static_cast<double>(sizes_.exact(x.value));
      return kind == "fp32" ? bits_of(static_cast<float>(number)) : bits_of(number);
    }
    expect(x.kind == Argument::integer, "a kernel that takes ", kind, " is given a float");
    const Int value = sizes_.exact(x.value);
    if (step.is_plugin) check_range(step, kind, value);
    return static_cast<uint64_t>(value);
  }

  void add_tensor_map(const Kernel& kernel, const Placed& view, KernelCall& call) const {
    const size_t number = call.tensor_maps.size();
    expect(number < kernel.tma_tiles.size(), "a kernel lacks the tile of a tensor map");
    call.tensor_maps[call.words.size()] = encode_tensor_map(view, kernel.tma_tiles[number]);
    call.words.push_back(0);
    if (!kernel.is_triton) return;
    // Triton passes the sizes and strides again, after the map.
    call.words.insert(call.words.end(), view.shape.begin(), view.shape.end());
    call.words.insert(call.words.end(), view.strides.begin(), view.strides.end());
  }

  KernelCall kernel_call(const Step& step, const Launch& launch) {
    const Kernel& kernel = engine_.plan.kernels[launch.kernel];
    const Module& module = engine_.kernels[launch.kernel];
    KernelCall call;
    call.function = module.function;
    call.grid = triple(step, launch.grid, "grid");
    call.block = triple(step, launch.threads, "block");
    if (launch.threads.empty()) call.block[0] = 32 * kernel.warps;
    const int64_t shared_bytes = sizes_(launch.shared_bytes);
    module.allow_shared_memory(shared_bytes);
    call.shared_bytes = shared_bytes > 0 ? shared_bytes : kernel.shared_bytes;
    call.waits = kernel.dependent_launch;
    for (size_t i = 0; i < launch.arguments.size(); i++) {
      const Argument& x = launch.arguments[i];
      if (x.kind == Argument::tensor_map) {
        add_tensor_map(kernel, placed(x), call);
      } else {
        call.words.push_back(word(step, kernel.parameters[i], x));
      }
    }
    // Every Triton kernel ends with two scratch pointers, which ours never use.
    if (kernel.is_triton) call.words.resize(call.words.size() + 2);
    return call;
  }

  const Engine& engine_;
  const Sizes& sizes_;
  const std::vector<Address>& addresses_;
  Address status_;
  std::deque<PluginInstance>& plugins_;
};

}  // namespace

Lowered lower(const Engine& engine, const Sizes& sizes, const std::vector<Address>& addresses,
              Address status, std::deque<PluginInstance>& plugins) {
  Lowering lowering(engine, sizes, addresses, status, plugins);
  Commands commands = lowering.convert(engine.plan.steps);
  return {std::move(commands), std::move(lowering.uses)};
}

}  // namespace glassrt
