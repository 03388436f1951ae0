#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>

#include "util/polling.h"

namespace hvdtf {

// Wakes threads of any process when a condition over sequentially consistent atomics may have
// changed. Zeroed memory is a valid FutexEvent.
class alignas(64) FutexEvent {
 public:
  void notify() {
    if (sleepers_ == 0) return;
    ++notifications_;
    syscall(SYS_futex, &notifications_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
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
    uint32_t seen = notifications_;
    ++sleepers_;
    if (!condition()) {
      timespec timeout{sleep / 1s, (sleep % 1s).count()};
      syscall(SYS_futex, &notifications_, FUTEX_WAIT, seen, &timeout, nullptr, 0);
    }
    --sleepers_;
    return condition();
  }

 private:
  // The futex word: a notification after it was read makes the sleep return at once.
  std::atomic<uint32_t> notifications_;
  // Raised before a waiter last checks its condition, so a notifier that reads 0 wakes nobody.
  std::atomic<uint32_t> sleepers_;
};

}  // namespace hvdtf
