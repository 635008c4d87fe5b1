#include "nvinfer/plugins/questions.h"

#include "nvinfer/plugins/adapter.h"
#include "nvinfer/plugins/expressions.h"
#include "nvinfer/support/driver.h"
#include "nvinfer/support/failures.h"

namespace glassrt::nvinfer {
namespace {

constexpr size_t kMostCombinations = nvinfer1::IPluginV2DynamicExt::kFORMAT_COMBINATION_LIMIT;
constexpr int32_t kMostOutputs = 1024;

Value creatorsIn(std::string const& library) {
  Registry& registry = Registry::instance();
  Value::List described;
  for (Creator const& x : library.empty() ? registry.all() : registry.open(library)) {
    Value::List fields;
    nvinfer1::PluginFieldCollection const* names = x.object->getFieldNames();
    for (int32_t i = 0; names != nullptr && i < names->nbFields; ++i) {
      fields.push_back(list(names->fields[i].name, names->fields[i].type));
    }
    described.push_back(list(x.name, x.version, x.space, x.file, x.isV3, x.releaseMark, fields));
  }
  return described;
}

Value inferred(Adapter& plugin, Value const& types, Value const& shapes, Value const& values) {
  Adapter::Types inputs;
  for (Value const& type : types.items()) inputs.push_back(type.as<nvinfer1::DataType>());
  Expressions builder;
  Value const outputs = builder.positions(
      plugin.outputShapes(builder.shapes(shapes), builder.shapes(values), builder));
  Sizes outputTypes;
  Sizes aliases;
  for (nvinfer1::DataType const type : plugin.outputTypes(inputs)) {
    aliases.push_back(plugin.aliasedInput(static_cast<int32_t>(outputTypes.size())));
    outputTypes.push_back(static_cast<int64_t>(type));
  }
  return list(outputTypes, builder.steps(), outputs, aliases, plugin.isBatched());
}

// Tries each of the next position's options, which are [type, format], after those `chosen`.
void combine(Adapter& plugin, Tensors& tensors, Value const& options, Sizes& chosen,
             Value::List& found) {
  size_t const position = chosen.size();
  if (position == tensors.all.size()) {
    found.push_back(list(chosen, plugin.tactics(tensors)));
    return;
  }
  chosen.push_back(0);
  for (Value const& option : options[position].items()) {
    tensors.all[position].type = option[0].as<nvinfer1::DataType>();
    tensors.all[position].format = option[1].as<nvinfer1::TensorFormat>();
    if (found.size() < kMostCombinations &&
        plugin.supports(tensors, static_cast<int32_t>(position))) {
      combine(plugin, tensors, options, chosen, found);
    }
    ++chosen.back();
  }
  chosen.pop_back();
}

Value answer(Value const& question) {
  std::string const& topic = question[0].bytes();
  if (topic == "start") return driver::hasGpu();
  if (topic == "creators") return creatorsIn(question[1].bytes());
  Value const& of = question[1];
  Creator const creator =
      Registry::instance().find(of[0].bytes(), of[1].bytes(), of[2].bytes(), of[3].bytes());
  auto const plugin = adapterFor(creator, of[4].bytes(), of[5], nvinfer1::TensorRTPhase::kBUILD);
  int32_t const count = plugin->outputCount();
  if (count < 1 || count > kMostOutputs) fail("its getNbOutputs gave " + std::to_string(count));
  if (topic == "count") return count;
  if (topic == "outputs") return inferred(*plugin, question[2], question[3], question[4]);
  Tensors tensors(question[2]);
  if (topic == "formats") {
    Sizes chosen;
    Value::List found;
    combine(*plugin, tensors, question[3], chosen, found);
    return found;
  }
  if (topic != "state") fail("this library is from another release of GlassRT");
  Value const saved = plugin->saved(tensors, question[3].as<int32_t>());
  return list(saved, plugin->workspaceBytes(tensors));
}

}  // namespace

Value answerTo(Value const& question) {
  try {
    return list(true, answer(question));
  } catch (std::exception const& error) {
    return list(false, error.what());
  }
}

}  // namespace glassrt::nvinfer

// For Python. The answer lasts until this thread's next question.
extern "C" TENSORRTAPI char const* glassrt_tensorrt_ask(char const* question, size_t bytes,
                                                        size_t* answerBytes) {
  using glassrt::nvinfer::Value;
  thread_local std::string answer;
  answer.clear();
  glassrt::nvinfer::answerTo(Value::decoded({question, bytes})).encodeInto(answer);
  *answerBytes = answer.size();
  return answer.data();
}
