#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <thread>

#include "gpu/device.h"
#include "request/pending.h"

namespace hvdtf {

// A thread that tells the framework when the device has finished with a batch.
//
// Making the framework's stream wait for ours would let us say so sooner, but it would hold up the
// rest of the backward pass, and an NCCL error could no longer fail the op.
class CompletionThread {
 public:
  // check() throws when the work will never finish; fail() is then told why.
  CompletionThread(const Device& device, PendingRequests& pending, std::function<void()> check,
                   std::function<void(const std::exception&)> fail);
  // Waits until every batch has finished, or until check() throws.
  ~CompletionThread();

  void add(Device::Event finished, Requests requests);
  // The batches that the device has yet to finish.
  size_t unfinished() const { return unfinished_; }

 private:
  struct Batch {
    Device::Event finished;
    Requests requests;
  };

  void run();

  const Device& device_;
  PendingRequests& pending_;
  const std::function<void()> check_;
  const std::function<void(const std::exception&)> fail_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Batch> batches_;
  bool stopping_ = false;
  std::atomic<size_t> unfinished_{0};  // a hint, which orders nothing
  std::thread thread_;
};

}  // namespace hvdtf
