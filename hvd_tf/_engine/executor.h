#pragma once

#include "gpu_executor.h"
#include "negotiation/leader.h"
#include "negotiation/submission_queue.h"

namespace hvdtf {

// Runs one batch of committed keys, in step with the other ranks.
class Executor {
 public:
  // `leader` is null on all but a host's first rank, and in a set that has one host.
  Executor(const Channel& channel, const GpuExecutor::Libraries& libraries, SharedSegment& segment,
           PendingRequests& pending, SubmissionQueue& queue, Leader* leader);

  void run(const std::vector<Match>& matches);
  // Ends the transports' work, after the last batch or after a fault.
  void shut_down();
  GpuExecutor& gpu() { return gpu_; }
  // Whether any batch has run without a rank that had joined.
  bool has_had_absences() const { return has_had_absences_; }

 private:
  struct Refusal {
    Request* request;
    bool is_agreed;  // and so refused only because a rank has joined
  };

  std::unique_ptr<Transport> make_host_transport(const Channel& channel);
  void run_on_cpu(const Requests& requests, bool is_eager);
  void refuse(const std::vector<Refusal>& refusals);
  bool has_joined() const { return joined_.contains(topology_.rank); }

  const Topology& topology_;
  SharedSegment& segment_;
  PendingRequests& pending_;
  SubmissionQueue& queue_;
  Leader* const leader_;
  const std::unique_ptr<Transport> host_;
  GpuExecutor gpu_;
  JoinedRanks joined_;
  std::atomic<bool> has_had_absences_{false};  // orders nothing
  bool may_offer_ahead_ = false;
  uint64_t keys_run_ = 0;
};

}  // namespace hvdtf
