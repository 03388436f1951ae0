#pragma once

#include <atomic>
#include <thread>

#include "watch/judge.h"
#include "watch/timeline.h"

namespace hvdtf {

// A thread on every rank that notices long waits, answers rank 0, and passes on fatal errors.
// It needs neither the engine's thread nor Python's lock, so a busy rank still counts as alive.
class Watchdog {
 public:
  Watchdog(const Channel& channel, const hvdtf_config& config, Host& host, Roster& roster);

  // Brackets a wait that no request stands for.
  void set_leaving(bool leaving) { leaving_since_ = leaving ? roster_.clock.load() : -1; }
  // Takes over from the thread, and waits until every rank has called it. Returns the
  // description of a rank that is exiting, or nothing if all are starting again.
  std::string close(bool exiting);
  Timeline& timeline() { return timeline_; }

 private:
  void tick();
  void read(Letter letter);
  void note_closing(const std::string& exiter);
  void pass_on_fault();
  void watch_rank_zero();
  void tell_rank_zero(Letter::Kind kind, std::string body);
  Status::Times times();
  Status status();
  [[noreturn]] void end_job(const std::string& reason);

  const Channel channel_;
  const Patience patience_;
  const int launcher_pid_;
  Host& host_;  // the global set's
  Roster& roster_;
  Mailbox mailbox_;
  Timeline timeline_;
  std::optional<Judge> judge_;

  // On a clock that skips the time for which this process was suspended.
  double now_ = 0;
  double next_check_ = 0;
  double last_progress_ = 0;
  std::optional<double> fault_seen_;
  std::optional<double> unanswered_since_;
  double last_poll_ = -INFINITY;
  Clock::time_point last_tick_, last_letter_;
  uint64_t last_step_ = 0;

  int closing_ranks_ = 0;
  std::string exiter_;
  bool released_ = false;

  // Neither orders anything.
  std::atomic<double> leaving_since_{-1};
  std::atomic<bool> handing_over_{false};
  Bell bell_{};
  std::thread thread_;
};

}  // namespace hvdtf
