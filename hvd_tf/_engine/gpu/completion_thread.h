#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <thread>

#include "gpu/device.h"
#include "request/pending.h"

namespace hvdtf {

// A thread that watches each batch until the device has finished it, and then finishes those of
// its requests that did not end at their launch.
class CompletionThread {
 public:
  struct Batch {
    Device::Event finished;
    Requests requests;
    size_t bytes;
    std::shared_ptr<void> visible;  // see PendingRequests::keep_visible
  };

  // check() throws when the work will never finish; fail() is then told why.
  CompletionThread(const Device& device, PendingRequests& pending, std::function<void()> check,
                   std::function<void(const std::exception&)> fail);
  // Waits until every batch has finished, or until check() throws.
  ~CompletionThread();

  void add(Batch batch);
  // The batches that the device has yet to finish.
  size_t unfinished() const { return unfinished_; }
  size_t unfinished_bytes() const { return unfinished_bytes_; }

 private:
  void run();

  const Device& device_;
  PendingRequests& pending_;
  const std::function<void()> check_;
  const std::function<void(const std::exception&)> fail_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Batch> batches_;
  bool stopping_ = false;
  std::atomic<size_t> unfinished_{0}, unfinished_bytes_{0};  // hints, which order nothing
  std::thread thread_;
};

}  // namespace hvdtf
