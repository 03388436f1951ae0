#pragma once

#include "watch/mailbox.h"
#include "watch/trace.h"

namespace hvdtf {

// Brings every rank's events to rank 0's file. The watchdog does the work, between its checks.
class Timeline {
 public:
  Timeline(const Topology& topology, Mailbox& mailbox, Recorder& recorder)
      : topology_(topology), mailbox_(mailbox), recorder_(recorder) {}

  // For the script's thread.
  void set(const hvdtf_timeline& wish);

  void tick();
  void read(const Letter& letter);

 private:
  void start(bool marks_batches);
  void hand_over(Letter::Kind kind);

  const Topology& topology_;
  Mailbox& mailbox_;
  Recorder& recorder_;

  std::mutex mutex_;  // guards the rest
  Clock::time_point zero_;
  std::optional<TraceEvents> events_;
  std::optional<TraceFile> file_;
  bool must_tell_ = false;
  int unanswered_ = 0;
};

}  // namespace hvdtf
