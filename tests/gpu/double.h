// What the doubles of CUDA, NCCL and the TensorFlow device share.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace fake {

inline void require(bool condition, const char* rule) {
  if (condition) return;
  std::fprintf(stderr, "GPU double: %s\n", rule);
  std::abort();
}

inline int setting(const char* name, int otherwise) {
  return std::getenv(name) ? std::atoi(std::getenv(name)) : otherwise;
}

// Device addresses are host memory with a bit set that makes the CPU fault on them.
constexpr uintptr_t kDeviceBit = uintptr_t{1} << 60;
inline bool is_device(const void* address) { return uintptr_t(address) & kDeviceBit; }
inline char* behind(const void* address) { return (char*)(uintptr_t(address) & ~kDeviceBit); }
inline char* behind_device(const void* address) {
  require(is_device(address), "a host pointer where device memory is needed");
  return behind(address);
}

// Work runs later, in order, on a thread of the stream's own.
class Stream {
 public:
  explicit Stream(int device) : device(device) {
    std::thread([this] {
      for (;;) {
        std::unique_lock<std::mutex> lock(mutex_);
        bool was_idle = queue_.empty();
        changed_.wait(lock, [&] { return !queue_.empty(); });
        auto work = std::move(queue_.front());
        queue_.pop_front();
        lock.unlock();
        if (was_idle) std::this_thread::sleep_for(std::chrono::microseconds(500));
        work();
        --unfinished_;
      }
    }).detach();
  }

  void defer(std::function<void()> work) {
    std::lock_guard<std::mutex> lock(mutex_);
    ++unfinished_;
    queue_.push_back(std::move(work));
    changed_.notify_one();
  }

  bool is_idle() const { return unfinished_ == 0; }

  const int device;

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  std::atomic<int> unfinished_{0};
};

inline void nap() { std::this_thread::sleep_for(std::chrono::microseconds(100)); }

}  // namespace fake

extern "C" {
// What has happened so far, for tests to read.
struct Counters {
  std::atomic<int64_t> launches, nccl_calls, copies, device_bytes, nccl_groups, nccl_threads,
      nccl_bytes, bytes_to_host,
      devices_used;  // the last has a bit for each device whose context was retained
};
extern Counters double_counters;

fake::Stream* double_stream(fake::Stream* or_default);
void double_synchronize();  // every stream of the current device
int cuCtxPushCurrent_v2(void*);
int cuCtxPopCurrent_v2(void**);
int cuStreamCreateWithPriority(fake::Stream**, unsigned, int);
int cuStreamSynchronize(fake::Stream*);
int cuStreamWaitEvent(fake::Stream*, void*, unsigned);
int cuEventCreate(void**, unsigned);
int cuEventDestroy_v2(void*);
int cuEventRecord(void*, fake::Stream*);
int cuEventQuery(void*);
int cuMemAlloc_v2(void**, size_t);
int cuMemFree_v2(void*);
int cuMemcpyAsync(void*, const void*, size_t, fake::Stream*);
int cuDevicePrimaryCtxRetain(void**, int);
int cuCtxGetDevice(int*);
void double_stall(fake::Stream*, int milliseconds);
}
