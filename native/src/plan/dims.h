// Dims are polynomials over atoms, as in glassrt/symbolic. Here they are only evaluated.
#pragma once

#include <optional>

#include "support/numbers.h"

namespace glassrt {

struct Term {
  Int coefficient;
  std::vector<int> atoms;
};

struct Dim {
  Int constant = 0;
  std::vector<Term> terms;

  bool is_fixed() const { return terms.empty(); }
  std::optional<int> atom() const;  // if it is nothing more
};

using Dims = std::vector<Dim>;

struct Atom {
  enum Kind : uint8_t { symbol, floordiv, mod, min, max, negative, broadcast, wrap, round };
  enum Source : uint8_t { shape, value, capacity, device, index, formula };

  Kind kind = symbol;
  Source source = formula;
  std::string key;  // as Python prints it
  Dims arguments;   // over earlier atoms
  std::optional<Dim> high;
  Int hint = 0;
  int64_t degree = 1;  // its value grows at most as this power of its symbols
  bool on_device = false;  // whether it depends on a count that a kernel writes
};

struct Atoms : std::vector<Atom> {
  bool on_device(const Dim& dim) const;
  bool on_device(const Dims& dims) const;
  std::string written(const Dim& dim) const;
  std::string written(const Dims& dims) const;
};

// Values for some symbols. After they are set, `derive` works out the atoms that follow from them.
class Sizes {
 public:
  explicit Sizes(const Atoms& atoms) : atoms_(&atoms), values_(atoms.size()) {}
  static Sizes typical(const Atoms& atoms);  // those that the engine is tuned for
  static Sizes largest(const Atoms& atoms);  // the top of the profile, or else typical

  void set(int symbol, Int value) { values_[symbol] = value; }
  bool has(int symbol) const { return values_[symbol].has_value(); }
  void derive();
  Sizes at_most() const;  // with each device count at its upper bound

  std::optional<Int> find(const Dim& dim) const;  // none if it is unknown, or overflows
  Int exact(const Dim& dim) const;
  int64_t operator()(const Dim& dim) const { return narrow(exact(dim)); }
  Shape operator()(const Dims& dims) const;
  Shape shape(const Dims& dims) const;  // a negative size is 0
  std::vector<int64_t> key() const;     // equal for equal values

 private:
  std::optional<Int> computed(const Atom& atom) const;

  const Atoms* atoms_;
  std::vector<std::optional<Int>> values_;
};

}  // namespace glassrt
