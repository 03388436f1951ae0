#pragma once

#include "monitor/mailbox.h"
#include "monitor/trace_file.h"
#include "request/recorder.h"

namespace hvdtf {

// Brings every rank's events to rank 0's file. A Python thread on each rank turns its records into
// JSON. The watchdog carries and writes that text, so rank 0's GIL bears only its own rank's share.
class Timeline {
 public:
  Timeline(const Topology& topology, Mailbox& mailbox, Recorder& recorder)
      : topology_(topology), mailbox_(mailbox), recorder_(recorder) {}

  // For the script's thread. Both wait until this rank's records have become events.
  void set(const hvdtf_timeline& wish);
  void finish();

  // For the Python thread. See hvdtf_take_records.
  long take_records(const hvdtf_record** records);
  void write_events(const char* events);

  // For the watchdog.
  void tick();
  void read(const ControlMessage& message);

 private:
  void switch_to(bool records);
  bool is_drained() const { return taken_.empty() && recorder_.is_empty(); }
  template <class Condition>
  void wait_until(Condition condition);

  const Topology& topology_;
  Mailbox& mailbox_;
  Recorder& recorder_;

  std::mutex mutex_;  // guards the rest
  std::vector<Recorder::Record> taken_;
  std::vector<hvdtf_record> taken_views_;
  std::string events_;
  std::optional<TraceFile> file_;
  int recordings_ = 0;
  bool is_finished_ = false;
  bool must_tell_ = false;
  int unanswered_ = 0;    // by the other ranks
  int answers_owed_ = 0;  // to rank 0
};

}  // namespace hvdtf
