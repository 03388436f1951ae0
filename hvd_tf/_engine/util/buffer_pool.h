#pragma once

#include <list>
#include <map>
#include <mutex>
#include <unordered_map>

#include "util/polling.h"

namespace hvdtf {

// Recycles large output buffers, because faulting in fresh pages costs more than reducing them.
// It holds at most twice the peak in use, and unmaps what has been idle for a while.
class BufferPool {
 public:
  static BufferPool& instance();

  void* take(size_t bytes);
  void give_back(void* buffer);
  void release_stale();

 private:
  struct Idle {
    void* buffer;
    size_t bytes;
    Clock::time_point since;
  };
  using Queue = std::list<Idle>;

  BufferPool();
  void release_oldest();

  std::mutex mutex_;
  std::unordered_map<void*, size_t> in_use_;
  Queue idle_;                                      // oldest first
  std::multimap<size_t, Queue::iterator> by_size_;  // for each size, oldest first
  size_t idle_bytes_ = 0;
  size_t used_bytes_ = 0;
  size_t peak_bytes_ = 0;
};

}  // namespace hvdtf
