#pragma once

#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

#include "request/request.h"

namespace hvdtf {

// Records this rank's finished requests, until the timeline takes them.
class Recorder {
 public:
  struct Record {
    std::string name;
    hvdtf_kind kind;
    int set;
    int peer;
    uint64_t number;
    size_t bytes;
    Clock::time_point called, started, finished;
  };

  void record(const Request& r) {
    if (r.called == Clock::time_point() || r.started == Clock::time_point()) return;
    const int peer = is_message(r.kind) ? r.peers[0] : -1;
    Record record{r.name,    r.kind,   r.set,     peer,        r.number,
                  r.bytes(), r.called, r.started, Clock::now()};
    std::lock_guard<std::mutex> lock(mutex_);
    records_.push_back(std::move(record));
  }
  std::vector<Record> take() {
    std::lock_guard<std::mutex> lock(mutex_);
    return std::exchange(records_, {});
  }

  bool is_empty() {
    std::lock_guard<std::mutex> lock(mutex_);
    return records_.empty();
  }

  std::atomic<bool> is_on{false};  // orders nothing

 private:
  std::mutex mutex_;
  std::vector<Record> records_;
};

}  // namespace hvdtf
