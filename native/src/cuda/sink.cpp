#include "cuda/sink.h"

#include <algorithm>

namespace glassrt {
namespace {

// Moves a sink between the branches of a graph.
class Branches {
 public:
  explicit Branches(Nodes& last) : last_(last), fork_{nullptr, last} {}

  // Gives the command that it may overlap with, by dependent launch. That is only the one before
  // it on its own branch: forks and joins wait for a kernel's end.
  const Command* go_to(const Command& command) {
    std::vector<End*> awaited;
    for (auto& [id, end] : ends_) {
      const auto& waits = command.waits;
      if (waits ? std::count(waits->begin(), waits->end(), id) > 0 : !end.is_awaited) {
        awaited.push_back(&end);
      }
    }
    if (awaited.empty()) awaited.push_back(&fork_);
    const bool follows = awaited.size() == 1 && !awaited[0]->is_awaited;
    last_.clear();
    for (End* end : awaited) {
      end->is_awaited = true;
      for (Handle node : end->nodes) {
        if (std::find(last_.begin(), last_.end(), node) == last_.end()) last_.push_back(node);
      }
    }
    return follows ? awaited[0]->command : nullptr;
  }

  void passed(const Command& command) {
    if (!command.waits) ends_.clear();
    (command.waits ? ends_[command.id] : fork_) = {&command, last_};
  }

 private:
  struct End {
    const Command* command;
    Nodes nodes;
    bool is_awaited = false;
  };

  Nodes& last_;
  End fork_;                 // the latest command that runs alone
  std::map<int, End> ends_;  // of those after it
};

bool waits_by_itself(const Command* command) {
  const KernelCall* call = command != nullptr ? std::get_if<KernelCall>(&command->work) : nullptr;
  return call != nullptr && call->waits;
}

}  // namespace

void Sink::emit(std::span<const Command> commands) {
  std::optional<Branches> branches;
  if (last() != nullptr) branches.emplace(*last());
  const Command* previous = nullptr;
  for (const Command& command : commands) {
    if (branches) previous = branches->go_to(command);
    if (const auto* call = std::get_if<KernelCall>(&command.work)) {
      launch(*call, call->waits && waits_by_itself(previous), command.name);
    } else if (const auto* copied = std::get_if<Copy>(&command.work)) {
      if (copied->bytes > 0) copy(*copied);
    } else if (const auto* filled = std::get_if<Fill>(&command.work)) {
      if (filled->bytes > 0) fill(*filled);
    } else if (const auto* host = std::get_if<CallHost>(&command.work)) {
      call_host(*host, command.name);
    } else {
      decide(std::get<Conditional>(command.work), command.name);
    }
    previous = &command;
    if (branches) branches->passed(command);
  }
  if (branches) branches->go_to(Command{{}, "the end"});
}

void Sink::decide(const Conditional& conditional, const char* name) {
  for (size_t block = 0; block < conditional.blocks.size(); block++) {
    if (conditional.blocks[block].empty()) continue;
    ConditionalNode node{.is_loop = conditional.is_loop, .context = gpu.context};
    check(cu.GraphConditionalHandleCreate(&node.condition, graph(), gpu.context, 0, 0), "adding ",
          quote(name), " to a CUDA graph");
    KernelCall set_condition;
    set_condition.function = conditional.set_condition;
    set_condition.words = {node.condition, conditional.condition, conditional.status, block == 0};
    launch(set_condition, false, name);
    add_node(node);
    inside(node.bodies[0], [&](Sink& inner) {
      inner.emit(conditional.blocks[block]);
      if (conditional.is_loop) inner.launch(set_condition, false, name);
    });
  }
}

void drive_from_host(const Conditional& conditional, Handle stream,
                     const std::function<void(size_t block)>& run) {
  while (true) {
    int64_t status = 0;
    uint8_t holds = 0;
    download(&status, conditional.status, sizeof status, stream);
    if (status != 0) return;
    download(&holds, conditional.condition, sizeof holds, stream);
    if (!conditional.is_loop) return run(holds != 0 ? 0 : 1);
    if (holds == 0) return;
    run(0);
  }
}

}  // namespace glassrt
