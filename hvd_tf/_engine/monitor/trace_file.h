#pragma once

#include <sys/types.h>

#include <string>

namespace hvdtf {

// The timeline's file. It takes events that each start with a comma and a new line, and is valid
// JSON after every call, so that a crash loses only what was not yet written.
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
