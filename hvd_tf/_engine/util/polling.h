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

// For a wait that recurs. While such waits are long, as on a slow link, it sleeps from the start:
// yielding would still take a third of a core from a backward pass that runs meanwhile.
class RecurringPoll {
 public:
  template <class Condition>
  void until(Condition condition) {
    const auto start = Clock::now();
    if (usual_wait_ < kPollingSpin / 2) {
      poll_until(condition);
    } else {
      const Duration pause = std::min<Duration>(usual_wait_ / 8, 500us);
      while (!condition()) std::this_thread::sleep_for(std::max(pause, poll_interval(start)));
    }
    usual_wait_ += (std::min<Duration>(Clock::now() - start, 2 * kPollingSpin) - usual_wait_) / 8;
  }

 private:
  Duration usual_wait_ = 0us;  // a moving average, in which one late peer counts little
};

}  // namespace hvdtf
