#pragma once

#include <atomic>

#include "util/fault.h"
#include "util/futex_event.h"

namespace hvdtf {

// A barrier over the ranks of one host. The time between two barriers is a step.
class HostBarrier {
 public:
  // In shared memory, and valid when zeroed.
  struct Shared {
    FutexEvent event;
    // Each arrival publishes all that the rank wrote during its step.
    alignas(64) std::atomic<uint64_t> arrivals;
  };

  HostBarrier(Shared& shared, int ranks, const Fault& fault)
      : shared_(shared), ranks_(ranks), fault_(fault) {}

  uint64_t step() const { return step_; }

  void wait() {
    wait_after([] {});
  }

  // Arrives first, so that the others need not wait for work that doesn't concern them.
  template <class Work>
  void wait_after(Work private_work) {
    arrive();
    private_work();
    for (Duration spin = 1ms; !is_complete(); spin = 0ms) {
      fault_.check();
      shared_.event.wait([&] { return is_complete() || fault_.raised(); }, spin, 1s);
    }
  }

  // For a rank with messages in flight, which move only while it calls make_progress().
  template <class MakeProgress>
  void wait(MakeProgress make_progress) {
    if (arrive()) return;
    poll_until([&] { return is_complete() || (fault_.check(), make_progress(), false); });
  }

  // Makes the waiting ranks look at the fault.
  void interrupt() { shared_.event.notify(); }

 private:
  // The last rank to arrive wakes the others, and gets true.
  bool arrive() {
    const bool is_last = ++shared_.arrivals == ++step_ * ranks_;
    if (is_last) shared_.event.notify();
    return is_last;
  }
  bool is_complete() const { return shared_.arrivals >= step_ * ranks_; }

  Shared& shared_;
  const int ranks_;
  const Fault& fault_;
  // The watchdog reads it as a sign of progress. It orders nothing.
  std::atomic<uint64_t> step_{0};
};

}  // namespace hvdtf
