#pragma once

#include "container/tensor_files.h"
#include "plan/plan.h"

namespace glassrt {

// From plan.json. Every number in the result refers to something that exists.
Plan read_plan(const Json& stored, const std::vector<StoredArray>& arrays);

// Parts of that, each in a file of its own.
Atoms read_atoms(const Json& list);
Dim read_dim(const Json& item, const Atoms& atoms);
Dims read_dims(std::span<const Json> items, const Atoms& atoms);
int read_symbol(const Json& item, const Atoms& atoms, Atom::Source source);
Signature read_signature(const Json& fields, const Atoms& atoms);
HostCode read_plugin(const Json& fields, const std::vector<StoredArray>& arrays);

}  // namespace glassrt
