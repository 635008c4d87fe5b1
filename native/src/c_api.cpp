// The C interface. No exception passes it.
#include <algorithm>

#include "runtime/context.h"

using namespace glassrt;

struct GlassRTEngine {
  std::shared_ptr<const Engine> shared;
};

struct GlassRTContext : Context {
  using Context::Context;
};

namespace {

thread_local std::string last_error;

GlassRTStatus report(GlassRTStatus status, const char* message) noexcept {
  try {
    last_error = message;
  } catch (const std::bad_alloc&) {
    last_error.clear();
  }
  return status;
}

// None of the pointers may be null.
template <class Action, class... Pointers>
GlassRTStatus guarded(const Action& action, const Pointers*... pointers) noexcept {
  try {
    require(((pointers != nullptr) && ...), "an argument is NULL");
    action();
    return GLASSRT_OK;
  } catch (const Error& error) {
    return report(error.status, error.what());
  } catch (const std::bad_alloc&) {
    return report(GLASSRT_ERROR_OUT_OF_MEMORY, "the host is out of memory");
  } catch (const std::exception& error) {
    return report(GLASSRT_ERROR_INTERNAL, error.what());
  } catch (...) {
    return report(GLASSRT_ERROR_PLUGIN, "a plugin threw an exception");
  }
}

GlassRTEngine* load_engine(const Bytes& whole, const std::string& label,
                           const GlassRTLoadOptions* given) {
  const GlassRTLoadOptions options = given != nullptr ? *given : GlassRTLoadOptions{};
  const auto is_a_list = [](const void* items, int32_t count) {
    return count == 0 || (count > 0 && items != nullptr);
  };
  require(options.device_plus_one >= 0 &&
              is_a_list(options.plugin_libraries, options.plugin_library_count) &&
              is_a_list(options.plugin_hosts, options.plugin_host_count),
          "the options for loading are invalid");
  return new GlassRTEngine{std::make_shared<const Engine>(whole, label, options)};
}

}  // namespace

const char* glassrt_last_error() { return last_error.c_str(); }
const char* glassrt_version() { return GLASSRT_VERSION; }

GlassRTStatus glassrt_engine_load(const char* path, const GlassRTLoadOptions* options,
                                  GlassRTEngine** engine) {
  if (engine != nullptr) *engine = nullptr;
  return guarded([&] { *engine = load_engine(Bytes::of_file(path), path, options); }, path, engine);
}

GlassRTStatus glassrt_engine_from_memory(const void* data, size_t bytes,
                                         const GlassRTLoadOptions* options,
                                         GlassRTEngine** engine) {
  if (engine != nullptr) *engine = nullptr;
  const auto load = [&] {
    *engine = load_engine(Bytes(data, data != nullptr ? bytes : 0), "the data", options);
  };
  return guarded(load, engine);
}

void glassrt_engine_destroy(GlassRTEngine* engine) { delete engine; }

int32_t glassrt_engine_tensor_count(const GlassRTEngine* engine) {
  return engine != nullptr ? static_cast<int32_t>(engine->shared->tensors.size()) : 0;
}

const GlassRTTensorInfo* glassrt_engine_tensor(const GlassRTEngine* engine, int32_t tensor) {
  const bool exists = 0 <= tensor && tensor < glassrt_engine_tensor_count(engine);
  return exists ? &engine->shared->tensors[tensor] : nullptr;
}

int32_t glassrt_engine_find_tensor(const GlassRTEngine* engine, const char* name) {
  for (int32_t i = 0; name != nullptr && i < glassrt_engine_tensor_count(engine); i++) {
    if (engine->shared->plan.signature.tensors[i].name == name) return i;
  }
  return -1;
}

const char* glassrt_engine_manifest(const GlassRTEngine* engine) {
  return engine != nullptr ? engine->shared->manifest.c_str() : nullptr;
}

const char* glassrt_engine_notice(const GlassRTEngine* engine) {
  const bool has_one = engine != nullptr && !engine->shared->notice.empty();
  return has_one ? engine->shared->notice.c_str() : nullptr;
}

int64_t glassrt_engine_context_bytes(const GlassRTEngine* engine) {
  int64_t bytes = -1;
  const auto measure = [&] {
    bytes = engine->shared->context_bytes(Sizes::largest(engine->shared->plan.atoms));
  };
  guarded(measure, engine);
  return bytes;
}

int32_t glassrt_engine_can_run_out_of_room(const GlassRTEngine* engine) {
  if (engine == nullptr) return 0;
  const Atoms& atoms = engine->shared->plan.atoms;
  return std::any_of(atoms.begin(), atoms.end(),
                     [](const Atom& atom) { return atom.source == Atom::capacity; });
}

int32_t glassrt_engine_state_count(const GlassRTEngine* engine) {
  return engine != nullptr ? static_cast<int32_t>(engine->shared->plan.signature.state.size()) : 0;
}

GlassRTStatus glassrt_context_create(GlassRTEngine* engine, uint32_t flags,
                                     GlassRTContext** context) {
  if (context != nullptr) *context = nullptr;
  const auto create = [&] {
    const Current current(engine->shared->gpu);
    *context = new GlassRTContext(engine->shared, flags);
  };
  return guarded(create, engine, context);
}

void glassrt_context_destroy(GlassRTContext* context) { delete context; }

GlassRTStatus glassrt_context_set_shape(GlassRTContext* context, int32_t tensor,
                                        const GlassRTShape* shape) {
  return guarded([&] { context->set_shape(tensor, *shape); }, context, shape);
}

GlassRTStatus glassrt_context_set_address(GlassRTContext* context, int32_t tensor, void* address) {
  return guarded([&] { context->set_address(tensor, reinterpret_cast<Address>(address)); },
                 context);
}

GlassRTStatus glassrt_context_set_values(GlassRTContext* context, int32_t tensor,
                                         const void* values) {
  return guarded([&] { context->set_values(tensor, values); }, context);
}

GlassRTStatus glassrt_context_shape(GlassRTContext* context, int32_t tensor, GlassRTShape* shape) {
  return guarded([&] { *shape = as_c_shape(context->shape(tensor)); }, context, shape);
}

GlassRTStatus glassrt_context_bytes(GlassRTContext* context, int32_t tensor, int64_t* bytes) {
  return guarded([&] { *bytes = context->bytes(tensor); }, context, bytes);
}

GlassRTStatus glassrt_context_enqueue(GlassRTContext* context, void* stream) {
  return guarded([&] { context->enqueue(stream); }, context);
}

GlassRTStatus glassrt_context_wait(GlassRTContext* context) {
  return guarded([&] { context->wait(); }, context);
}

GlassRTStatus glassrt_context_result_shape(GlassRTContext* context, int32_t tensor,
                                           GlassRTShape* shape) {
  return guarded([&] { *shape = as_c_shape(context->result_shape(tensor)); }, context, shape);
}

GlassRTStatus glassrt_context_run(GlassRTContext* context, const void* const* inputs) {
  return guarded([&] { context->run(inputs); }, context);
}

GlassRTStatus glassrt_context_read(GlassRTContext* context, int32_t tensor, void* target,
                                   int64_t bytes) {
  return guarded([&] { context->read(tensor, target, bytes); }, context);
}

GlassRTStatus glassrt_context_seed(GlassRTContext* context, uint64_t seed) {
  const auto restart = [&] {
    const Current current(context->engine().gpu);
    context->executor().seed(seed);
  };
  return guarded(restart, context);
}

GlassRTStatus glassrt_context_state(GlassRTContext* context, int32_t position,
                                    GlassRTStateInfo* info) {
  const auto describe = [&] {
    require(static_cast<size_t>(position) < context->engine().plan.signature.state.size(),
            "there is no state tensor ", position);
    const Current current(context->engine().gpu);
    *info = context->executor().state.info(position);
  };
  return guarded(describe, context, info);
}

GlassRTStatus glassrt_context_reset_state(GlassRTContext* context) {
  const auto reset = [&] {
    const Current current(context->engine().gpu);
    context->executor().state.reset();
  };
  return guarded(reset, context);
}
