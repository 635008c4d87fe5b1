// Reads a plan's dims and its signature.
#include <algorithm>

#include "container/plan_reader.h"
#include "container/tagged.h"

namespace glassrt {
namespace {

// In characters. Only messages use a key, and one atom can name another twice.
constexpr size_t kLongestKey = 400;
constexpr int64_t kHighestDegree = 1 << 20;

int64_t degree_of(const Atom& atom, const Atoms& earlier) {
  int64_t highest = 0;
  for (const Dim& argument : atom.arguments) {
    for (const Term& term : argument.terms) {
      int64_t degree = 0;
      for (const int factor : term.atoms) degree += earlier[factor].degree;
      highest = std::max(highest, degree);
    }
  }
  expect(highest <= kHighestDegree, "the formulas of its dims are too long");
  return atom.kind == Atom::negative || atom.kind == Atom::wrap ? 0 : highest;
}

void read_symbol_fields(Atom& atom, const Json& entry, const Atoms& earlier) {
  atom.key = entry.at(1).string();
  atom.source =
      one_of<Atom::Source>({"shape", "value", "capacity", "device", "index"}, entry.at(2).string());
  if (!entry.at(4).is_null()) atom.high = read_dim(entry.at(4), earlier);
  atom.hint = entry.at(5).wide();
  atom.on_device = atom.source == Atom::device;
}

bool has_valid_arguments(const Atom& atom) {
  const Dims& arguments = atom.arguments;
  switch (atom.kind) {
    case Atom::negative: return arguments.size() == 1;
    case Atom::floordiv:
    case Atom::mod: return arguments.size() == 2;
    case Atom::wrap:
    case Atom::round:
      return arguments.size() == 2 && arguments[1].is_fixed() && arguments[1].constant > 0 &&
             arguments[1].constant <= 64;
    default: return !arguments.empty();
  }
}

TensorSpec read_spec(const Json& fields, const Atoms& atoms) {
  TensorSpec spec;
  spec.name = fields["name"].string();
  spec.dtype = dtype_named(fields["dtype"]["dtype"].string());
  spec.shape = read_dims(items_of(fields["shape"]), atoms);
  spec.on_device = atoms.on_device(spec.shape);
  const size_t rank = spec.shape.size();
  expect(rank <= GLASSRT_MAX_RANK, quote(spec.name), " has more than ", GLASSRT_MAX_RANK, " axes");
  spec.has_profile = optional_field(fields, "low") && optional_field(fields, "high");
  if (spec.has_profile) {
    spec.low = integers_of(fields["low"]);
    spec.high = integers_of(fields["high"]);
    expect(spec.low.size() == rank && spec.high.size() == rank, "a profile has the wrong rank");
  }
  for (const Json& axis : listed(fields, "squeezed")) spec.squeezed.push_back(axis.integer());
  for (const Json& axis : listed(fields, "order")) spec.order.push_back(axis.integer());
  if (spec.order.empty()) {
    for (size_t axis = 0; axis < rank; axis++) spec.order.push_back(static_cast<int64_t>(axis));
  }
  expect(is_permutation_of_axes(spec.order, rank), "a tensor has an invalid order of axes");
  return spec;
}

void read_state(const Json& fields, const Atoms& atoms, Signature& signature) {
  for (const Json& item : listed(fields, "lengths")) {
    const Json& length = item["StateLength"];
    signature.lengths.push_back({read_symbol(length["symbol"], atoms, Atom::device),
                                 read_dim(length["room"], atoms),
                                 read_dim(length["after"], atoms)});
  }
  for (const Json& item : listed(fields, "tensors")) {
    const Json& stored = item["StateTensor"];
    StateTensor tensor{stored["input"].string(), dtype_named(stored["dtype"]["dtype"].string()),
                       read_dims(items_of(stored["shape"]), atoms), -1, -1};
    expect(tensor.shape.size() <= GLASSRT_MAX_RANK, "a state tensor has too many axes");
    if (optional_field(stored, "axis")) {
      tensor.axis = number_below(tensor.shape.size(), stored["axis"], "axis");
      tensor.length = number_below(signature.lengths.size(), stored["length"], "length");
    }
    signature.state.push_back(std::move(tensor));
  }
  for (const Json& item : listed(fields, "conditions")) {
    const Json& condition = item["StateCondition"];
    signature.conditions.push_back(
        {read_dim(condition["holds"], atoms), condition["message"].string()});
  }
}

}  // namespace

Dim read_dim(const Json& item, const Atoms& atoms) {
  Dim dim;
  if (item.kind() != Json::Kind::object) {
    dim.constant = item.wide();
    return dim;
  }
  for (const Json& stored : item["dim"].list()) {
    Term term{stored.at(0).wide(), {}};
    for (const Json& atom : stored.list().subspan(1)) {
      term.atoms.push_back(number_below(atoms.size(), atom, "atom"));
    }
    if (term.atoms.empty()) {
      dim.constant = term.coefficient;
    } else {
      dim.terms.push_back(std::move(term));
    }
  }
  expect(!dim.is_fixed(), "a dim is not a polynomial");
  return dim;
}

Dims read_dims(std::span<const Json> items, const Atoms& atoms) {
  Dims dims;
  for (const Json& item : items) dims.push_back(read_dim(item, atoms));
  return dims;
}

int read_symbol(const Json& item, const Atoms& atoms, Atom::Source source) {
  const int atom = read_dim(item, atoms).atom().value_or(-1);
  expect(atom >= 0 && atoms[atom].source == source, "its plan has a dim where a symbol belongs");
  return atom;
}

Atoms read_atoms(const Json& list) {
  Atoms atoms;
  for (const Json& entry : list.list()) {
    const std::string& kind = entry.at(0).string();
    Atom atom;
    atom.kind = one_of<Atom::Kind>(
        {"symbol", "floordiv", "mod", "min", "max", "negative", "broadcast", "wrap", "round"},
        kind);
    if (atom.kind == Atom::symbol) {
      read_symbol_fields(atom, entry, atoms);
    } else {
      atom.arguments = read_dims(entry.list().subspan(1), atoms);
      expect(has_valid_arguments(atom), "a dim has an invalid ", kind);
      atom.on_device = atoms.on_device(atom.arguments);
      atom.degree = degree_of(atom, atoms);
      atom.key = text(kind, "(", atoms.written(atom.arguments), ")");
    }
    if (atom.key.size() > kLongestKey) atom.key = text(kind, "(...)");
    atoms.push_back(std::move(atom));
  }
  return atoms;
}

Signature read_signature(const Json& fields, const Atoms& atoms) {
  Signature signature;
  std::vector<TensorSpec>& tensors = signature.tensors;
  for (const char* side : {"inputs", "outputs"}) {
    signature.input_count = tensors.size();
    for (const Json& item : items_of(fields[side])) {
      tensors.push_back(read_spec(item["TensorSpec"], atoms));
    }
  }
  for (const Json& item : listed(fields, "requirements")) {
    const Json& x = item["Requirement"];
    signature.requirements.push_back(
        {read_dim(x["left"], atoms), read_dim(x["right"], atoms), x["message"].string()});
  }
  for (const Json& item : listed(fields, "host_values")) {
    const Json& value = item["HostValue"];
    size_t input = 0;
    while (input < signature.input_count && tensors[input].name != value["input"].string()) input++;
    expect(input < signature.input_count, "its plan reads sizes from an input that it lacks");
    tensors[input].holds_sizes = true;
    signature.host_values.push_back({read_symbol(value["symbol"], atoms, Atom::value),
                                     static_cast<int>(input), value["position"].integer()});
  }
  for (const Json& guess : listed(fields, "guesses")) signature.guesses.push_back(guess.string());
  signature.is_random = flag(fields, "is_random");
  signature.index_limits = read_dims(listed(fields, "index_limits"), atoms);
  if (const Json* state = optional_field(fields, "state")) {
    read_state((*state)["State"], atoms, signature);
  }
  return signature;
}

}  // namespace glassrt
