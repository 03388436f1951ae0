// The timeline's format: Chrome trace events, one to a line. docs/diagnosing.md describes it.
#pragma once

#include <unordered_map>

#include "base/topology.h"
#include "order/recorder.h"

namespace hvdtf {

// Turns one rank's notes into events. Each event starts with a comma and a new line.
class TraceEvents {
 public:
  // `zero` is the moment, on this rank's clock, from which all ranks count.
  TraceEvents(const Topology& topology, Clock::time_point zero, bool marks_batches)
      : topology_(topology), zero_(zero), marks_batches_(marks_batches) {}

  std::string format(const std::vector<Recorder::Note>& notes);

 private:
  std::string place(const std::string& title, const Recorder::Note& note, std::string& events);

  const Topology& topology_;
  const Clock::time_point zero_;
  const bool marks_batches_;
  Clock::time_point last_batch_;
  // For each tensor, when each of this rank's rows is free. Events in one row must not overlap.
  std::unordered_map<std::string, std::vector<Clock::time_point>> rows_;
};

// Valid JSON after every call, so that a crash loses only what was not yet written.
class TraceFile {
 public:
  explicit TraceFile(int descriptor);
  TraceFile(const TraceFile&) = delete;
  ~TraceFile();

  void append(const std::string& events);

 private:
  const int descriptor_;
  off_t end_ = 0;  // of the last event
  bool has_failed_ = false;
};

}  // namespace hvdtf
