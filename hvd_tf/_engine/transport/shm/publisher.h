#pragma once

#include <algorithm>
#include <cstring>

#include "kernels/cpu.h"
#include "util/polling.h"

namespace hvdtf {

// Copies bytes into shared memory that other ranks will read, in whichever way is quicker now.
//
// An ordinary store must first take its line back from the readers' caches. Between cores that
// share no cache, that takes three times as long as streaming past the caches. Between others,
// streaming only makes the readers fetch from memory. Threads move, and a virtual machine hides
// its layout, so both ways are timed as they run.
class Publisher {
 public:
  void copy(const char* from, char* to, size_t bytes) {
    if (bytes < kSmallestBytes) return void(std::memcpy(to, from, bytes));
    const bool is_trial = ++copies_ % kCopiesPerTrial == 0;
    const bool streams = (cached_cost_ > kMargin * streamed_cost_) != is_trial;
    const auto start = Clock::now();
    streams ? stream(from, to, bytes) : void(std::memcpy(to, from, bytes));
    const double sample = std::chrono::duration<double, std::nano>(Clock::now() - start).count();
    double& cost = streams ? streamed_cost_ : cached_cost_;
    cost += (std::min(sample / bytes, 2 * cost) - cost) / 4;  // the cap discounts a preemption
  }

 private:
  static constexpr size_t kSmallestBytes = 16 << 10;
  static constexpr unsigned kCopiesPerTrial = 32;
  static constexpr double kMargin = 1.5;  // for what streaming costs the readers

  double cached_cost_ = 0.1, streamed_cost_ = 0.1;  // moving averages, in ns for a byte
  unsigned copies_ = 0;
};

}  // namespace hvdtf
