// Makes a plan concrete for one set of sizes and addresses. All shape arithmetic happens here.
#pragma once

#include "cuda/commands.h"
#include "runtime/engine.h"

namespace glassrt {

struct Lowered {
  Commands commands;
  std::vector<bool> uses;  // by buffer: whether any command has its address
};

// `addresses` are by buffer, and `status` is the word that shows a fault.
Lowered lower(const Engine& engine, const Sizes& sizes, const std::vector<Address>& addresses,
              Address status, std::deque<PluginInstance>& plugins);

}  // namespace glassrt
