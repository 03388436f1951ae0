#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <thread>

#include "executor.h"

namespace hvdtf {

// Takes a process set's requests from any thread, and runs them in the order of the table's log.
//
// One thread at a time makes progress: the engine's own, or a caller that has nothing else to do.
// Such inline progress saves two wake-ups, which cost more than a small sum.
class Engine {
 public:
  Engine(const Channel& channel, const GpuExecutor::Libraries& gpu, SharedSegment& segment,
         PendingRequests& pending);
  ~Engine();

  void submit(const hvdtf_request& given, Caller caller);
  // Makes progress on the calling thread until is_done(), or until nothing has happened for a short
  // while.
  void progress_inline(const std::function<bool()>& is_done);
  void notice_cancellation();
  // Ends collectives for every rank of the set.
  void leave();
  // Leaves, and waits for the committed ones.
  void stop();
  bool has_had_absences() const { return executor_.has_had_absences(); }

 private:
  bool try_lock() { return !progress_lock_.is_held && !progress_lock_.is_held.exchange(true); }
  void progress_until(const std::function<bool()>& is_done);
  void unlock();
  bool has_work() const;
  bool has_ended() const { return leaving_rank_ || table_.fault.raised(); }
  // Does what can be done without waiting for a request. Returns whether it ran a batch.
  bool advance(bool is_inline);
  Duration pause() const;
  void run();

  const Topology& topology_;
  SharedSegment& segment_;
  NegotiationTable& table_;
  NegotiationTable::ProgressLock& progress_lock_;
  PendingRequests& pending_;
  SubmissionQueue queue_;
  const std::unique_ptr<Leader> leader_;
  Executor executor_;

  // These, the leader and the executor belong to the holder of the progress lock.
  std::optional<int> leaving_rank_;
  bool must_retry_withdrawal_ = false;
  // Others read these two, to see whether there is work. They order nothing.
  std::atomic<uint64_t> log_position_{0};
  std::atomic<bool> needs_thread_{false};

  // Set after a request's own flag, so the sweep that clears it sees that flag.
  std::atomic<bool> has_cancellations_{false};
  std::thread thread_;
};

}  // namespace hvdtf
