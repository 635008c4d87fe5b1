#include "plan/plan.h"

#include <algorithm>

namespace glassrt {

int64_t Plan::counter_bytes() const {
  int last = 0;
  for (const Buffer& buffer : buffers) {
    if (buffer.place == Buffer::counters) last = std::max(last, buffer.position);
  }
  return kCounterSetBytes * (1 + last);
}

bool Plan::has_blocks() const {
  return std::any_of(steps.begin(), steps.end(), [](const Step& x) { return !x.blocks.empty(); });
}

ArenaLayout Plan::arena_layout(const Sizes& sizes) const {
  ArenaLayout layout{std::vector<int64_t>(buffers.size())};
  std::vector<int64_t> ends(buffers.size());
  for (const int number : arena_order) {
    int64_t& start = layout.offsets[number];
    for (const int other : buffers[number].above) start = std::max(start, ends[other]);
    ends[number] = plus(start, aligned(buffers[number].bytes(sizes)));
    layout.bytes = std::max(layout.bytes, ends[number]);
  }
  return layout;
}

int64_t Plan::room_for(size_t tensor, const Sizes& sizes) const {
  const TensorSpec& spec = signature.tensors[tensor];
  if (spec.on_device) return buffers[spec.buffer].bytes(sizes);
  return times(product(sizes.shape(spec.shape)), spec.dtype->bytes());
}

}  // namespace glassrt
