#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <thread>

#include "order/leader.h"
#include "runner.h"

namespace hvdtf {

// Takes a process set's requests from any thread, and runs them in the order of the board's log.
//
// One thread at a time attends to that: the engine's own, or a caller that has nothing else to do.
// The second saves waking a thread, and being woken by it, which costs more than a small sum.
class Engine {
 public:
  Engine(const Channel& channel, const Gpu::Libraries& gpu, Host& host, Pending& pending);
  ~Engine();

  void submit(const hvdtf_request& given, Caller caller);
  // Lends the calling thread until is_done(), or until nothing has happened for a short while.
  void attend(const std::function<bool()>& is_done);
  void notice_cancellation();
  // Ends collectives for every rank of the set.
  void leave();
  // Leaves, and waits for the committed ones.
  void stop();

 private:
  bool take_over() { return !doorbell_.attended && !doorbell_.attended.exchange(true); }
  void work_until(const std::function<bool()>& is_done);
  void hand_back();
  bool has_work() const;
  bool has_ended() const { return leaver_ || board_.fault.raised(); }
  // Does what can be done without waiting for a request. Returns whether it ran a batch.
  bool advance(bool is_inline);
  Duration pause() const;
  void run();

  const Topology& topology_;
  Host& host_;
  Board& board_;
  Board::Doorbell& doorbell_;
  Pending& pending_;
  Desk desk_;
  Runner runner_;

  // These belong to the thread that attends.
  std::optional<Leader> leader_;
  std::optional<int> leaver_;
  bool must_retry_withdrawal_ = false;
  // Others read these two, to see whether there is work. They order nothing.
  std::atomic<uint64_t> log_position_{0};
  std::atomic<bool> needs_thread_{false};

  // Set after a request's own flag, so the sweep that clears it sees that flag.
  std::atomic<bool> has_cancellations_{false};
  std::thread thread_;
};

}  // namespace hvdtf
