#include "plan/dims.h"

#include <algorithm>

namespace glassrt {
namespace {

// Below it, no atom's own arithmetic overflows.
constexpr Int kLargestValue = Int{1} << 125;

Int floor_quotient(Int x, Int divisor) {
  return x / divisor - (x % divisor != 0 && (x < 0) != (divisor < 0));
}

Int floor_remainder(Int x, Int divisor) { return x - floor_quotient(x, divisor) * divisor; }

// To that many significant bits, with ties to even.
Int rounded_to_bits(Int x, int bits) {
  Int unit = 1;
  while ((x < 0 ? -x : x) / unit >> bits != 0) unit *= 2;
  const Int steps = floor_quotient(x, unit);
  return (steps + (2 * (x - steps * unit) + (steps & 1) > unit)) * unit;
}

}  // namespace

std::optional<int> Dim::atom() const {
  const bool is_atom =
      constant == 0 && terms.size() == 1 && terms[0].coefficient == 1 && terms[0].atoms.size() == 1;
  return is_atom ? std::optional(terms[0].atoms[0]) : std::nullopt;
}

bool Atoms::on_device(const Dim& dim) const {
  for (const Term& term : dim.terms) {
    for (const int atom : term.atoms) {
      if ((*this)[atom].on_device) return true;
    }
  }
  return false;
}

bool Atoms::on_device(const Dims& dims) const {
  return std::any_of(dims.begin(), dims.end(), [&](const Dim& dim) { return on_device(dim); });
}

std::string Atoms::written(const Dim& dim) const {
  std::string sum;
  const auto add = [&](Int coefficient, const std::string& factors) {
    const Int size = coefficient < 0 ? -coefficient : coefficient;
    if (coefficient < 0 || !sum.empty()) sum += sum.empty() ? "-" : coefficient < 0 ? " - " : " + ";
    sum += factors.empty() ? text(size) : size == 1 ? factors : text(size, "*", factors);
  };
  for (const Term& term : dim.terms) {
    std::string factors;
    for (const int atom : term.atoms) factors += (factors.empty() ? "" : "*") + (*this)[atom].key;
    add(term.coefficient, factors);
  }
  if (dim.constant != 0 || sum.empty()) add(dim.constant, "");
  return sum;
}

std::string Atoms::written(const Dims& dims) const {
  std::string listed;
  for (const Dim& dim : dims) listed += (listed.empty() ? "" : ", ") + written(dim);
  return listed;
}

Sizes Sizes::typical(const Atoms& atoms) {
  Sizes sizes(atoms);
  for (size_t i = 0; i < atoms.size(); i++) {
    if (atoms[i].source <= Atom::capacity) sizes.values_[i] = atoms[i].hint;
  }
  sizes.derive();
  return sizes;
}

Sizes Sizes::largest(const Atoms& atoms) {
  Sizes sizes = typical(atoms);
  for (size_t i = 0; i < atoms.size(); i++) {
    const std::optional<Dim>& high = atoms[i].high;
    if (atoms[i].source == Atom::shape && high && high->is_fixed()) {
      sizes.values_[i] = high->constant;
    }
  }
  sizes.derive();
  return sizes;
}

void Sizes::derive() {
  for (size_t i = 0; i < values_.size(); i++) {
    if ((*atoms_)[i].kind != Atom::symbol) values_[i] = computed((*atoms_)[i]);
  }
}

Sizes Sizes::at_most() const {
  Sizes most = *this;
  for (size_t i = 0; i < values_.size(); i++) {
    const Atom& atom = (*atoms_)[i];
    if (atom.source == Atom::device && atom.high) most.values_[i] = most.find(*atom.high);
    if (atom.kind != Atom::symbol && atom.on_device) most.values_[i] = most.computed(atom);
  }
  return most;
}

std::optional<Int> Sizes::find(const Dim& dim) const {
  Int total = dim.constant;
  for (const Term& term : dim.terms) {
    Int part = term.coefficient;
    for (const int atom : term.atoms) {
      const std::optional<Int>& factor = values_[atom];
      if (!factor || __builtin_mul_overflow(part, *factor, &part)) return std::nullopt;
    }
    if (__builtin_add_overflow(total, part, &total)) return std::nullopt;
  }
  return -kLargestValue < total && total < kLargestValue ? std::optional(total) : std::nullopt;
}

Int Sizes::exact(const Dim& dim) const {
  if (const std::optional<Int> value = find(dim)) return *value;
  fail(GLASSRT_ERROR_INPUT, "the size ", atoms_->written(dim).substr(0, 200),
       " is too large, or no input gives it");
}

Shape Sizes::operator()(const Dims& dims) const {
  Shape values;
  for (const Dim& dim : dims) values.push_back((*this)(dim));
  return values;
}

Shape Sizes::shape(const Dims& dims) const {
  Shape sizes = (*this)(dims);
  for (int64_t& size : sizes) size = std::max<int64_t>(size, 0);
  return sizes;
}

std::vector<int64_t> Sizes::key() const {
  std::vector<int64_t> words;
  for (size_t i = 0; i < values_.size(); i++) {
    if ((*atoms_)[i].source <= Atom::capacity) {
      words.push_back(static_cast<int64_t>(values_[i].value_or(0)));
    }
  }
  return words;
}

std::optional<Int> Sizes::computed(const Atom& atom) const {
  std::vector<Int> x;
  for (const Dim& argument : atom.arguments) {
    const std::optional<Int> value = find(argument);
    if (!value) return std::nullopt;
    x.push_back(*value);
  }
  switch (atom.kind) {
    // A zero divisor belongs to an empty tensor, whose other dims must still evaluate.
    case Atom::floordiv: return x[1] != 0 ? floor_quotient(x[0], x[1]) : 0;
    case Atom::mod: return x[1] != 0 ? floor_remainder(x[0], x[1]) : 0;
    case Atom::min: return *std::min_element(x.begin(), x.end());
    case Atom::max: return *std::max_element(x.begin(), x.end());
    case Atom::negative: return x[0] < 0;
    case Atom::broadcast:
      return std::count(x.begin(), x.end(), 0) ? 0 : *std::max_element(x.begin(), x.end());
    case Atom::wrap: {
      const Int half = Int{1} << (x[1] - 1);
      return floor_remainder(x[0] + half, 2 * half) - half;
    }
    case Atom::round: return rounded_to_bits(x[0], static_cast<int>(x[1]));
    default: return std::nullopt;
  }
}

}  // namespace glassrt
