#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "gpu/gpu.h"
#include "move/plan.h"
#include "order/leader.h"
#include "order/pending.h"

namespace hvdtf {

// Takes requests from any thread, and runs them on its own in the order of the board's log.
class Engine {
 public:
  Engine(const Channel& channel, const hvdtf_config& config, Host& host, Pending& pending);
  ~Engine();

  void submit(const hvdtf_request& given);
  void notice_cancellation();
  // Ends collectives for every rank, and waits for the committed ones.
  void stop();

 private:
  void admit(std::unique_ptr<Request>& request);
  void run();
  int run_until_a_rank_leaves();
  void wait_for_work(bool retry_soon);
  void execute(const std::vector<Match>& matches);
  void run_allreduces(const Requests& requests);
  void run_copies(const Requests& requests);
  void refuse(const Requests& mismatched);
  // Returns whether some must be tried again.
  bool withdraw_cancelled();
  void end(const Error& error);

  const Topology& topology_;
  Host& host_;
  Board& board_;
  Pending& pending_;
  Pipeline pipeline_;
  Gpu gpu_;
  std::optional<Leader> leader_;
  uint64_t log_position_ = 0;

  // Guards what follows, and keeps asking and withdrawing apart.
  std::mutex mutex_;
  uint64_t unnamed_calls_ = 0;
  std::optional<Requests> held_;  // while set, new requests wait here instead of being asked
  std::optional<Error> ended_;

  // Set after a request's own flag, so the sweep that clears it sees that flag.
  std::atomic<bool> has_cancellations_{false};
  std::thread thread_;
};

}  // namespace hvdtf
