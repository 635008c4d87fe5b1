#pragma once

#include <cstdint>
#include <functional>

namespace glassrt {

// Calls work(first, end) for ranges of at most `grain` items that cover 0 to `count`, and throws
// what the first failure threw. A call from inside such work stays on its thread.
void in_threads(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& work);

}  // namespace glassrt
