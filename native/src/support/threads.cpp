#include "support/threads.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

#include "support/numbers.h"

namespace glassrt {
namespace {

constexpr int kMostThreads = 16;
thread_local bool is_one_of_several = false;

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : kMostThreads;
}

}  // namespace

void in_threads(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& work) {
  const int64_t ranges = ceil_div(count, grain);
  if (ranges <= 1 || is_one_of_several) {
    for (int64_t first = 0; first < count; first += grain) {
      work(first, std::min(count, first + grain));
    }
    return;
  }
  std::atomic<int64_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  const auto take_ranges = [&] {
    is_one_of_several = true;
    try {
      for (int64_t range = next++; range < ranges && !failed; range = next++) {
        work(range * grain, std::min(count, (range + 1) * grain));
      }
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
    is_one_of_several = false;
  };
  const auto wanted = std::min<int64_t>({ranges, usable_cores(), kMostThreads});
  std::vector<std::thread> helpers;
  helpers.reserve(wanted);
  try {
    for (int64_t i = 1; i < wanted; i++) helpers.emplace_back(take_ranges);
  } catch (const std::system_error&) {  // those that did start take all the ranges
  }
  take_ranges();
  for (std::thread& helper : helpers) helper.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace glassrt
