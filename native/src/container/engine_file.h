// Opens an engine file, as glassrt/container/engine_file.py does.
#pragma once

#include "plan/plan.h"
#include "weights/recipes.h"

namespace glassrt {

struct EngineFile {
  std::string manifest;
  Plan plan;
  std::vector<RecipePointer> weights;  // which still have to read the file
  int64_t memory_limit = 0;
};

// `label` names the file in errors.
EngineFile read_engine(const Bytes& whole, const std::string& label);

}  // namespace glassrt
