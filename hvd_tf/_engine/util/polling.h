// Waiting for what cannot wake a thread: MPI requests and CUDA events.
#pragma once

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <thread>

namespace hvdtf {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::nanoseconds;
using namespace std::chrono_literals;

// How long to sleep between polls of something that cannot wake us: a small share of the time
// already waited, so that neither a short wait nor a long one costs much.
inline Duration poll_interval(Clock::time_point since) {
  return std::clamp<Duration>((Clock::now() - since) / 32, 20us, 20ms);
}

// A waiting thread yields, because ranks often outnumber cores. But TensorFlow's idle threads then
// spin without yielding back, so a caller whose rank has a core keeps it for a moment first.
inline thread_local Duration time_before_yielding = 0us;

inline void yield_after(Clock::time_point since) {
  if (Clock::now() - since >= time_before_yielding) sched_yield();
}

// A poll yields for this long, and then sleeps between its attempts.
constexpr Duration kPollingSpin = 2ms;
template <class Condition>
void poll_until(Condition condition) {
  for (auto start = Clock::now(); !condition();) {
    if (Clock::now() - start < kPollingSpin) {
      yield_after(start);
    } else {
      std::this_thread::sleep_for(poll_interval(start));
    }
  }
}

}  // namespace hvdtf
