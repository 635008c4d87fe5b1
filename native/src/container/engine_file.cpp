#include "container/engine_file.h"

#include <algorithm>

#include "container/plan_reader.h"
#include "container/tagged.h"
#include "support/advice.h"

namespace glassrt {
namespace {

constexpr int kFileFormat = 1;
constexpr int kPlanFormat = 3;

std::string head_of(const Bytes& bytes) {
  return bytes.part(0, std::min<int64_t>(bytes.size(), 64)).copy();
}

// Ultralytics puts a length and a JSON object before an engine.
Bytes without_prefix(const Bytes& whole) {
  const std::string head = head_of(whole);
  if (head.size() < 5 || head[4] != '{' || head.starts_with("PK\3\4")) return whole;
  const int64_t end = 4 + static_cast<int64_t>(little_endian(head, 0, 4));
  const bool is_prefix = end <= whole.size() && whole.part(end - 1, 1).copy() == "}";
  return is_prefix ? whole.part(end, whole.size() - end) : whole;
}

const char* what_else_it_is(const std::string& head) {
  if (head.starts_with("ftrt") || head.starts_with("ptrt")) {
    return ": it is a TensorRT engine, which only TensorRT can run; build from the ONNX file "
           "instead";
  }
  if (head.starts_with("version https://git-lfs")) {
    return ": it is a Git LFS pointer; run `git lfs pull`";
  }
  if (head.starts_with('<')) return ": it is an HTML or XML page; the download may have failed";
  if (head.starts_with('\x08')) return ": it looks like an ONNX model, which has to be built first";
  return "";
}

NamedWeights read_weights(const Archive& archive, const Json& manifest) {
  const std::vector<StoredArray> arrays = read_arrays(archive, manifest["weights"]);
  const Json* tied = optional_field(manifest, "tied");
  NamedWeights weights;
  size_t next = 0;
  for (const Json& name : manifest["weight_names"].list()) {
    if (tied != nullptr && tied->find(name.string()) != nullptr) continue;
    expect(next < arrays.size(), "it has fewer weights than names");
    weights[name.string()] = arrays[next++];
  }
  expect(next == arrays.size(), "it has more weights than names");
  const auto named = [&](const std::string& name) -> StoredArray& {
    expect(weights.contains(name), "it lacks '", name, "'");
    return weights[name];
  };
  for (size_t i = 0; tied != nullptr && i < tied->keys().size(); i++) {
    weights[tied->keys()[i]] = named(tied->values()[i].string());
  }
  const Json* packed = optional_field(manifest, "bit_packed");
  for (size_t i = 0; packed != nullptr && i < packed->keys().size(); i++) {
    StoredArray& array = named(packed->keys()[i]);
    array.dtype = dtype_named(packed->values()[i].at(0).string());
    array.shape = sizes_in(packed->values()[i].at(1));
    array.bit_packed = array.dtype->bits < 8;
    expect(ceil_div(times(product(array.shape), array.dtype->bits), 8) == array.bytes.size(),
           array.bytes.size(), " bytes are not ", array.dtype->name, array.shape);
  }
  return weights;
}

void require_a_plan(const Json& manifest, const std::string& label) {
  const Json& format = manifest["plan_format"];
  const std::string& built_for = manifest["built_for"].string();
  if (!built_for.starts_with("sm_")) {
    fail(GLASSRT_ERROR_NEEDS_PYTHON, label, " was built for ", built_for, ". ", advice::kRebuild);
  }
  if (format.is_null()) {
    fail(GLASSRT_ERROR_NEEDS_PYTHON, label, " has no kernels yet, since it is compiled for the ",
         "first inputs that it gets. Build it for yours: ", advice::kBuildForShapes);
  }
  if (format.wide() != kPlanFormat) {
    fail(GLASSRT_ERROR_NEEDS_PYTHON, label, " has plan format ", format.wide(),
         ", and this library reads format ", kPlanFormat, ". ", advice::kRebuild);
  }
}

void read_contents(const Archive& archive, const Json& manifest, const std::string& label,
                   EngineFile& file) {
  const NamedWeights weights = read_weights(archive, manifest);
  if (const Json* limit = optional_field(manifest["options"], "memory_limit")) {
    file.memory_limit = limit->integer();
  }
  require_a_plan(manifest, label);
  const Json stored = Json::parse(archive["plan.json"].copy());
  const Json& fields = stored["plan"]["Plan"];
  if (flag(fields, "outdated")) {
    fail(GLASSRT_ERROR_NEEDS_PYTHON, label, " has an earlier release's kernels. ",
         advice::kRebuild);
  }
  const std::vector<StoredArray> arrays = read_arrays(archive, stored["arrays"]);
  file.plan = read_plan(stored, arrays);
  const std::string& built_for = manifest["built_for"].string();
  expect(built_for == text("sm_", file.plan.architecture), "it was built for ", built_for,
         ", its plan for sm_", file.plan.architecture);

  file.weights = read_recipes(listed(fields, "weights"), weights, arrays);
  const Sizes none(file.plan.atoms);
  for (const Buffer& buffer : file.plan.buffers) {
    if (buffer.place != Buffer::weight) continue;
    const int64_t bytes = file.weights[buffer.position]->bytes();
    expect(bytes == buffer.bytes(none), "weight ", buffer.position, " has ", bytes,
           " bytes, its buffer ", buffer.bytes(none));
  }
}

}  // namespace

EngineFile read_engine(const Bytes& whole, const std::string& label) {
  const Bytes zip = without_prefix(whole);
  const std::string head = head_of(zip);
  expect(head.starts_with("PK\3\4"), label, " is not a GlassRT engine", what_else_it_is(head));
  Int format = 0;
  try {
    const Archive archive(whole);
    EngineFile file;
    file.manifest = archive["manifest.json"].copy();
    const Json manifest = Json::parse(file.manifest);
    format = manifest["format"].wide();
    expect(format >= kFileFormat, "it has no valid format number");
    if (format == kFileFormat) {
      read_contents(archive, manifest, label, file);
      return file;
    }
  } catch (const Error& error) {
    if (error.status == GLASSRT_ERROR_NEEDS_PYTHON) throw;
    fail(GLASSRT_ERROR_FILE, label, " is truncated, damaged or not an engine: ",
         std::string_view(error.what()).substr(0, 300));
  }
  fail(GLASSRT_ERROR_FILE, label, " has format ", format, ", from a newer GlassRT than this one");
}

}  // namespace glassrt
