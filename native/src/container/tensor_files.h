// The arrays of an engine, which lie in safetensors members.
#pragma once

#include "container/archive.h"
#include "support/dtypes.h"
#include "support/json.h"

namespace glassrt {

struct StoredArray {
  DType dtype = nullptr;
  Shape shape;
  Bytes bytes;
  bool bit_packed = false;  // several elements share a byte
};

// The table lists each array's member, key and type.
std::vector<StoredArray> read_arrays(const Archive& archive, const Json& table);

Shape sizes_in(const Json& list);  // none of which is negative

}  // namespace glassrt
