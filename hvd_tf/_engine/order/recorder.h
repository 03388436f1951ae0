#pragma once

#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

#include "order/request.h"

namespace hvdtf {

// Notes this rank's finished requests for the timeline. The watchdog takes them from here.
class Recorder {
 public:
  struct Note {
    std::string name;
    hvdtf_kind kind;
    int set;
    uint64_t number;
    size_t bytes;
    Clock::time_point called, started, finished;
  };

  void note(const Request& r) {
    if (r.called == Clock::time_point() || r.started == Clock::time_point()) return;
    Note note{r.name, r.kind, r.set, r.number, r.bytes(), r.called, r.started, Clock::now()};
    std::lock_guard<std::mutex> lock(mutex_);
    notes_.push_back(std::move(note));
  }
  std::vector<Note> take() {
    std::lock_guard<std::mutex> lock(mutex_);
    return std::exchange(notes_, {});
  }

  std::atomic<bool> is_on{false};  // orders nothing

 private:
  std::mutex mutex_;
  std::vector<Note> notes_;
};

}  // namespace hvdtf
