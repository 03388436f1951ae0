#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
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

// For what cannot wake us. Yields while the wait is short, and then sleeps.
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

// Wakes threads of any process when a condition over sequentially consistent atomics may have
// changed. Zeroed memory is a valid Bell.
class alignas(64) Bell {
 public:
  void ring() {
    if (sleepers_ == 0) return;
    ++rings_;
    syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  // Spins, then sleeps at most once.
  template <class Condition>
  bool wait(Condition condition, Duration spin, Duration sleep) {
    if (condition()) return true;
    for (auto start = Clock::now(); Clock::now() - start < std::min(spin, sleep);) {
      yield_after(start);
      if (condition()) return true;
    }
    if (sleep <= spin) return false;
    uint32_t seen = rings_;
    ++sleepers_;
    if (!condition()) {
      timespec timeout{sleep / 1s, (sleep % 1s).count()};
      syscall(SYS_futex, &rings_, FUTEX_WAIT, seen, &timeout, nullptr, 0);
    }
    --sleepers_;
    return condition();
  }

 private:
  // The futex word: a ring after it was read makes the sleep return at once.
  std::atomic<uint32_t> rings_;
  // Raised before the last look at the condition, so a ringer that reads 0 has been seen.
  std::atomic<uint32_t> sleepers_;
};

}  // namespace hvdtf
