#pragma once

#include <map>
#include <mutex>

#include "request/pending.h"
#include "transport/shm/segment.h"

namespace hvdtf {

// The job's process sets, and this rank's side of those that hold it.
class ProcessSetTable {
 public:
  // The pointers are null on a rank outside the set, and otherwise must last until remove().
  void add(const hvdtf_set& set, SharedSegment* segment, PendingRequests* pending) {
    std::lock_guard<std::mutex> lock(mutex_);
    sets_[set.id] = {{set.job_ranks, set.job_ranks + set.size}, segment, pending};
  }
  void remove(int id) {
    std::lock_guard<std::mutex> lock(mutex_);
    sets_.erase(id);
  }

  // An unknown set has no ranks.
  std::vector<int> ranks(int id) const {
    std::lock_guard<std::mutex> lock(mutex_);
    return sets_.count(id) ? sets_.at(id).ranks : std::vector<int>();
  }
  int size(int id) const {
    std::lock_guard<std::mutex> lock(mutex_);
    return sets_.count(id) ? sets_.at(id).ranks.size() : 0;
  }

  template <class Visit>
  void for_each(Visit visit) {
    std::lock_guard<std::mutex> lock(mutex_);
    for (auto& [id, set] : sets_) {
      if (set.segment) visit(id, *set.segment, *set.pending);
    }
  }
  template <class Visit>
  void for_each_request(Visit visit) {
    for_each([&](int id, SharedSegment&, PendingRequests& pending) {
      pending.for_each_wait([&](const Request& request) { visit(id, request); });
    });
    messages.for_each_wait([&](const Request& request) { visit(request.set, request); });
  }

  // Seconds for which this process has run, kept by the watchdog. It orders nothing.
  std::atomic<double> clock{0};
  Recorder recorder;
  PendingRequests messages{clock, recorder};  // the sends and receives of every set
  std::atomic<uint64_t> message_progress{0};  // grows while their packets move. It orders nothing

 private:
  struct Set {
    std::vector<int> ranks;
    SharedSegment* segment;
    PendingRequests* pending;
  };

  mutable std::mutex mutex_;
  std::map<int, Set> sets_;
};

}  // namespace hvdtf
