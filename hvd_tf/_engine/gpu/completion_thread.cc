#include "gpu/completion_thread.h"

#include <pthread.h>

namespace hvdtf {

CompletionThread::CompletionThread(const Device& device, PendingRequests& pending,
                                   std::function<void()> check,
                                   std::function<void(const std::exception&)> fail)
    : device_(device),
      pending_(pending),
      check_(std::move(check)),
      fail_(std::move(fail)),
      thread_(&CompletionThread::run, this) {}

CompletionThread::~CompletionThread() {
  {
    std::lock_guard<std::mutex> lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void CompletionThread::add(Batch batch) {
  ++unfinished_;
  unfinished_bytes_ += batch.bytes;
  {
    std::lock_guard<std::mutex> lock(mutex_);
    batches_.push_back(std::move(batch));
  }
  changed_.notify_one();
}

void CompletionThread::run() try {
  pthread_setname_np(pthread_self(), "hvd_tf gpu");
  for (;;) {
    std::unique_lock<std::mutex> lock(mutex_);
    changed_.wait(lock, [&] { return stopping_ || !batches_.empty(); });
    if (batches_.empty()) return;
    Batch batch = std::move(batches_.front());
    batches_.pop_front();
    lock.unlock();
    {
      Device::Scope scope(device_);
      device_.await(batch.finished, check_);
    }
    check_();  // NCCL's kernels also return when they fail
    --unfinished_;
    unfinished_bytes_ -= batch.bytes;
    for (Request* request : batch.requests) pending_.finish(*request);
  }
} catch (const std::exception& error) {
  fail_(error);
}

}  // namespace hvdtf
