#pragma once

#include "monitor/process_set_table.h"
#include "monitor/status.h"

namespace hvdtf {

// Measures what this rank is waiting for, and for how long. Its clock skips the time for which
// the process was suspended, so that a job that is stopped and continued reports no stall.
class WaitTracker {
 public:
  explicit WaitTracker(ProcessSetTable& process_sets) : process_sets_(process_sets) {}

  // Brackets a wait that no request stands for. Any thread may call it.
  void set_leaving(bool leaving) { leaving_since_ = leaving ? process_sets_.clock.load() : -1; }

  // Advances the clock, and returns its seconds.
  double tick();
  Status::Times times() const;
  Status status() const;

 private:
  ProcessSetTable& process_sets_;
  double now_ = 0;
  double last_progress_ = 0;
  uint64_t last_step_ = 0;
  Clock::time_point last_tick_ = Clock::now();
  std::atomic<double> leaving_since_{-1};  // orders nothing
};

}  // namespace hvdtf
