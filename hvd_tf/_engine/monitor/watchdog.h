#pragma once

#include <atomic>
#include <thread>

#include "monitor/close_barrier.h"
#include "monitor/fault_relay.h"
#include "monitor/rank_zero_check.h"
#include "monitor/timeline.h"

namespace hvdtf {

// A thread on every rank that drives the other parts of monitor/, and ends the job when one says
// so. It needs neither the engine's thread nor the GIL, so a busy rank still counts as alive.
class Watchdog {
 public:
  // Ends every rank. It is empty in an elastic job, where a fault only leads to a reset.
  using Abort = std::function<void()>;

  // `segment` is the global set's.
  Watchdog(const Channel& channel, const hvdtf_config& config, SharedSegment& segment,
           ProcessSetTable& process_sets, Abort abort);

  // Takes over from the thread, and waits until every rank has called it. Returns the
  // description of a rank that is exiting, or nothing if all are starting again. In an elastic
  // job the launcher has done that waiting.
  std::string close(bool is_exiting);
  WaitTracker& waits() { return waits_; }
  Timeline& timeline() { return timeline_; }

 private:
  void tick();
  void dispatch(const ControlMessage& message);
  void end_job(const std::string& reason);

  const Channel channel_;
  const StallLimits limits_;
  const int launcher_pid_;
  const Abort abort_;
  SharedSegment& segment_;
  Mailbox mailbox_;
  WaitTracker waits_;
  Timeline timeline_;
  const std::unique_ptr<StallInspector> inspector_;  // on rank 0
  RankZeroCheck rank_zero_check_;                    // on the others
  FaultRelay fault_relay_;
  CloseBarrier close_barrier_;

  double now_ = 0;
  double next_check_ = 0;

  std::atomic<bool> is_closing_{false};  // orders nothing: joining the thread does
  FutexEvent event_{};
  std::thread thread_;
};

}  // namespace hvdtf
