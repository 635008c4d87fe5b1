// Reads a plan's buffers, kernels and steps.
#include "container/plan_reader.h"

#include <algorithm>
#include <set>

#include "container/tagged.h"

namespace glassrt {
namespace {

int small_number(const Json& fields, const char* name) {
  const Json* found = optional_field(fields, name);
  return found != nullptr ? number_below(1 << 24, *found, name) : 0;
}

TmaTile read_tile(const Json& fields) {
  TmaTile tile{};
  tile.item_bytes = small_number(fields, "itemsize");
  tile.swizzle = small_number(fields, "swizzle");
  tile.box = integers_of(fields["box"]);
  if (const Json* im2col = optional_field(fields, "im2col")) {
    const Json& walk = (*im2col)["Im2col"];
    tile.is_im2col = true;
    tile.lower = integers_of(walk["lower"]);
    tile.upper = integers_of(walk["upper"]);
    tile.strides = integers_of(walk["strides"]);
  }
  return tile;
}

// cuBLASLt and cuDNN are called only from Python. Each such step has a kernel of our own too.
bool calls_a_library(const Json& variant) {
  const auto launches = items_of(variant["launches"]);
  return std::any_of(launches.begin(), launches.end(), [](const Json& launch) {
    return tag_of(launch) == "HostCall" && launch["HostCall"]["code"].string().starts_with('{');
  });
}

class PlanReader {
 public:
  explicit PlanReader(const std::vector<StoredArray>& arrays) : arrays_(arrays) {}

  Plan read(const Json& stored) {
    const Json& fields = stored["plan"]["Plan"];
    plan_.architecture = small_number(fields, "architecture");
    plan_.atoms = read_atoms(stored["atoms"]);
    plan_.signature = read_signature(fields["signature"]["Signature"], plan_.atoms);
    plan_.resets_status = flag(fields, "resets_status");
    for (const Json& dim : listed(fields, "device_dims")) {
      plan_.device_dims.push_back(read_symbol(dim, plan_.atoms, Atom::device));
    }
    for (const Json& item : listed(fields, "faults")) plan_.faults.push_back(fault(item["Fault"]));
    buffer_count_ = listed(fields, "buffers").size();
    weight_count_ = listed(fields, "weights").size();
    for (const Json& item : listed(fields, "buffers")) add_buffer(item["Buffer"]);
    plan_.arena_order = buffers(fields, "arena_order");
    for (const Json& item : listed(fields, "kernels")) add_kernel(item["Kernel"]);
    plan_.steps = steps(listed(fields, "steps"));
    return std::move(plan_);
  }

 private:
  Dim dim(const Json& item) const { return read_dim(item, plan_.atoms); }
  Dims dims(const Json& fields, const char* name) const {
    return read_dims(listed(fields, name), plan_.atoms);
  }
  int buffer(const Json& item) const { return number_below(buffer_count_, item, "buffer"); }

  std::vector<int> buffers(const Json& fields, const char* name) const {
    std::vector<int> numbers;
    for (const Json& item : listed(fields, name)) numbers.push_back(buffer(item));
    return numbers;
  }

  Fault fault(const Json& fields) const {
    Fault made;
    made.message = fields["message"].string();
    made.is_overflow = optional_field(fields, "narrowing") != nullptr;
    if (const Json* capacity = optional_field(fields, "capacity")) {
      made.capacity = read_symbol(*capacity, plan_.atoms, Atom::capacity);
      made.needed = dim(fields["dim"]);
    }
    return made;
  }

  size_t positions_in(Buffer::Place place) const {
    const Signature& signature = plan_.signature;
    switch (place) {
      case Buffer::weight: return weight_count_;
      case Buffer::input: return signature.input_count;
      case Buffer::output: return signature.tensors.size() - signature.input_count;
      case Buffer::state: return plan_.state_words();
      case Buffer::kept: return signature.state.size() + signature.lengths.size();
      default: return buffer_count_;
    }
  }

  void add_buffer(const Json& fields) {
    const std::string& name = fields["place"]["place"].string();
    const auto place = one_of<Buffer::Place>(
        {"arena", "weight", "input", "output", "state", "kept", "counters", "alarm", "generator"},
        name);
    const int position = number_below(positions_in(place), fields["position"], name.c_str());
    if (place == Buffer::input || place == Buffer::output) {
      const size_t first = place == Buffer::output ? plan_.signature.input_count : 0;
      plan_.signature.tensors[first + position].buffer = static_cast<int>(plan_.buffers.size());
    }
    plan_.buffers.push_back({place, dtype_named(fields["dtype"]["dtype"].string()),
                             dim(fields["count"]), position, buffers(fields, "above")});
  }

  void add_kernel(const Json& fields) {
    Kernel& kernel = plan_.kernels.emplace_back();
    kernel.entry = fields["entry"].string();
    if (kernel.entry.empty()) kernel.entry = fields["name"].string();
    for (const Json& kind : listed(fields, "parameters")) {
      kernel.parameters.push_back(kind.string());
      expect(!kind.string().empty(), "a kernel's parameter has no type");
    }
    const int cubin = number_below(arrays_.size(), fields["cubin"]["bytes"], "array");
    expect(used_cubins_.insert(cubin).second, "two kernels have one cubin");
    kernel.cubin = arrays_[cubin].bytes.copy();
    kernel.is_triton = fields["language"].string() == "triton";
    kernel.dependent_launch = flag(fields, "dependent_launch");
    kernel.prefers_shared_memory = flag(fields, "prefers_shared_memory");
    kernel.warps = small_number(fields, "launch_warps");
    kernel.shared_bytes = small_number(fields, "shared_bytes");
    for (const Json& tile : listed(fields, "tma_tiles")) {
      kernel.tma_tiles.push_back(read_tile(tile["TmaTile"]));
    }
  }

  Argument argument(const Json& item) const {
    Argument made;
    if (item.is_null()) return made;
    const std::string tag = item.kind() == Json::Kind::object ? tag_of(item) : "";
    if (is_real(item)) {
      made.kind = Argument::real;
      made.number = real_of(item);
    } else if (tag == "BufferArgument") {
      made.kind = Argument::address;
      made.buffer = buffer(item[tag]["buffer"]);
    } else if (tag == "TensorMap") {
      made.kind = Argument::tensor_map;
      made.buffer = buffer(item[tag]["buffer"]);
      made.value = dim(item[tag]["offset"]);
      made.sizes = dims(item[tag], "sizes");
      made.strides = dims(item[tag], "strides");
      expect(made.sizes.size() == made.strides.size(), "a tensor map lacks strides or sizes");
    } else {
      made.kind = Argument::integer;
      made.value = dim(item);
    }
    return made;
  }

  Launch launch(const Json& item, const Json& step) {
    const bool calls_host = tag_of(item) == "HostCall";
    const Json& fields = item[calls_host ? "HostCall" : "KernelLaunch"];
    Launch made;
    for (const Json& x : listed(fields, "arguments")) made.arguments.push_back(argument(x));
    if (calls_host) {
      made.capturable = flag(fields, "capturable");
      made.host_code = static_cast<int>(plan_.host_code.size());
      add_host_code(fields["code"].string(), step, made.arguments);
      return made;
    }
    made.kernel = number_below(plan_.kernels.size(), fields["kernel"], "kernel");
    made.grid = dims(fields, "grid");
    made.threads = dims(fields, "threads");
    made.shared_bytes = dim(fields["shared_bytes"]);
    expect(made.grid.size() <= 3 && made.threads.size() <= 3, "a launch has more than 3 axes");
    expect(made.arguments.size() == plan_.kernels[made.kernel].parameters.size(),
           "a launch's arguments are not its kernel's");
    return made;
  }

  void add_host_code(const std::string& code, const Json& step,
                     const std::vector<Argument>& arguments) {
    expect(optional_field(step, "plugin") != nullptr, "step ", quote(step["name"].string()),
           " calls host code, but has no plugin");
    HostCode& added =
        plan_.host_code.emplace_back(read_plugin(step["plugin"]["PluginInfo"], arrays_));
    added.code = code;
    added.node = step["nodes"].at(0).string();
    expect(added.roles.size() == arguments.size(), "a call's arguments are not its plugin's");
    for (const Argument& x : arguments) {
      expect(x.kind == Argument::null || x.kind == Argument::tensor_map,
             "a plugin's argument is not a tensor");
    }
  }

  void read_variants(const Json& fields, Step& step) {
    step.is_plugin = optional_field(fields, "plugin") != nullptr;
    for (const Json& item : listed(fields, "variants")) {
      const Json& stored = item["Variant"];
      if (!step.is_plugin && calls_a_library(stored)) continue;
      Variant& variant = step.variants.emplace_back();
      variant.guard = dims(stored, "guard");
      for (const Json& x : listed(stored, "launches"))
        variant.launches.push_back(launch(x, fields));
    }
    plan_.library_steps += step.variants.size() < listed(fields, "variants").size();
    expect(!step.variants.empty() && step.variants.back().guard.empty(), "step ", quote(step.name),
           " has no variant for all sizes");
    expect(step.is_plugin || !step.variants.back().launches.empty(), "step ", quote(step.name),
           " has neither its kernels nor a plugin");
  }

  Step step(const Json& item, size_t position) {
    Step made;
    made.kind = one_of<Step::Kind>({"KernelStep", "CopyStep", "IfStep", "LoopStep"}, tag_of(item));
    const Json& fields = item.values()[0];
    made.name = fields["name"].string();
    made.reads = buffers(fields, "reads");
    made.writes = buffers(fields, "writes");
    if (optional_field(fields, "waits")) made.waits.emplace();
    for (const Json& other : listed(fields, "waits")) {
      expect(0 <= other.wide() && other.wide() < position, "step ", quote(made.name),
             " waits for a step that is not before it");
      made.waits->push_back(static_cast<int>(other.wide()));
    }
    if (made.kind == Step::kernel) {
      read_variants(fields, made);
    } else if (made.kind == Step::copy) {
      expect(!made.reads.empty() && !made.writes.empty(), "a copy lacks a buffer");
    } else {
      made.condition = buffer(fields["condition"]);
      const bool is_loop = made.kind == Step::loop;
      made.blocks.push_back(steps(items_of(fields[is_loop ? "body" : "then_steps"])));
      if (!is_loop) made.blocks.push_back(steps(items_of(fields["else_steps"])));
    }
    return made;
  }

  std::vector<Step> steps(std::span<const Json> items) {
    std::vector<Step> made;
    for (const Json& item : items) made.push_back(step(item, made.size()));
    return made;
  }

  const std::vector<StoredArray>& arrays_;
  Plan plan_;
  size_t buffer_count_ = 0, weight_count_ = 0;
  std::set<int> used_cubins_;
};

// Evaluating the dims finds one that nothing gives a value.
void check_dims(const Plan& plan) {
  const Sizes sizes = Sizes::typical(plan.atoms);
  for (const Buffer& buffer : plan.buffers) buffer.bytes(sizes);
  plan.arena_layout(sizes);
  for (const StateTensor& tensor : plan.signature.state) product(sizes.shape(tensor.shape));
  for (size_t i = 0; i < plan.signature.tensors.size(); i++) {
    const TensorSpec& spec = plan.signature.tensors[i];
    expect(spec.buffer >= 0 || !spec.on_device, quote(spec.name), " has no buffer");
    plan.room_for(i, sizes);
  }
}

}  // namespace

Plan read_plan(const Json& stored, const std::vector<StoredArray>& arrays) {
  Plan plan = PlanReader(arrays).read(stored);
  check_dims(plan);
  return plan;
}

}  // namespace glassrt
