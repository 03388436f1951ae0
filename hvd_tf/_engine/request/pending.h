#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "request/recorder.h"

namespace hvdtf {

// Owns this rank's requests from submission until they are done. Its lock is never held while
// waiting for another rank, so the watchdog can always look inside.
class PendingRequests {
 public:
  // `clock` is the watchdog's, on which stalls are measured.
  PendingRequests(const std::atomic<double>& clock, Recorder& recorder)
      : recorder(recorder), clock_(clock) {}

  // Reuses a finished request if there is one: for small tensors, malloc costs more than the sum.
  std::unique_ptr<Request> blank();
  // Throws, and leaves the request with the caller, if its key is in use or there is no room.
  Request& add(std::unique_ptr<Request>& request);
  Request& at(const Key& key);
  bool contains(const Key& key);
  std::unique_ptr<Request> remove(const Key& key);
  // These free the key, then tell the framework.
  void finish(Request& request);
  void fail(Request& request, hvdtf_status status, const std::string& reason);
  void fail_all(hvdtf_status status, const std::string& message);

  template <class Visit>
  void for_each(Visit visit) {
    std::lock_guard<std::mutex> lock(mutex_);
    for (auto& [key, request] : requests_) visit(*request);
  }

  // For a request that is about to end at its launch on a GPU, where it can still stall. The
  // watchdog sees it for as long as the result lasts.
  std::shared_ptr<void> keep_visible(const Request& request);
  // As for_each, with those requests too. They have no tensors.
  template <class Visit>
  void for_each_wait(Visit visit) {
    for_each(visit);
    std::lock_guard<std::mutex> lock(mutex_);
    for (const Request& request : on_device_) visit(request);
  }

  bool empty() const { return count_ == 0; }
  bool calls_python() const { return python_count_ > 0; }

  Recorder& recorder;

 private:
  std::unique_ptr<Request> extract(const Key& key);  // under the lock

  const std::atomic<double>& clock_;
  std::atomic<size_t> count_{0};  // a hint for callers that wait; it orders nothing
  // Raised before a request is asked for, so whoever cuts a batch that holds it sees the count.
  std::atomic<size_t> python_count_{0};
  std::mutex mutex_;
  std::unordered_map<Key, std::unique_ptr<Request>, KeyHash> requests_;
  std::vector<std::unique_ptr<Request>> spares_;
  std::list<Request> on_device_;
};

}  // namespace hvdtf
