#include "util/buffer_pool.h"

#include <pthread.h>
#include <sys/mman.h>

namespace hvdtf {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kHugePage = 2 << 20;
constexpr size_t kMostIdleBytes = size_t{4} << 30;
constexpr Duration kMostIdleTime = 30s;

// Eight sizes per doubling, so that changing shapes reuse buffers and waste at most an eighth.
size_t size_class(size_t bytes) {
  size_t grain = kPage;
  while (grain * 16 < bytes) grain *= 2;
  return (std::max<size_t>(bytes, 1) + grain - 1) / grain * grain;
}

void* map(size_t bytes) {
  size_t slack = bytes >= kHugePage ? kHugePage : 0;
  void* memory =
      mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  if (slack == 0) return memory;
  size_t before = -reinterpret_cast<uintptr_t>(memory) % kHugePage;
  char* aligned = static_cast<char*>(memory) + before;
  if (before > 0) munmap(memory, before);
  munmap(aligned + bytes, slack - before);
  madvise(aligned, bytes, MADV_HUGEPAGE);
  return aligned;
}

}  // namespace

BufferPool& BufferPool::instance() {
  static BufferPool* pool = new BufferPool;  // never destroyed: tensors can outlive static objects
  return *pool;
}

BufferPool::BufferPool() {
  // A forked child frees tensors too, so it must not inherit a held lock.
  auto unlock = [] { instance().mutex_.unlock(); };
  pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
}

void* BufferPool::take(size_t wanted) {
  if (wanted > SIZE_MAX / 32) return nullptr;
  const size_t bytes = size_class(wanted);
  std::lock_guard<std::mutex> lock(mutex_);
  void* buffer;
  if (auto [first, last] = by_size_.equal_range(bytes); first != last) {
    --last;  // the newest is the likeliest to be in the cache
    buffer = last->second->buffer;
    idle_.erase(last->second);
    by_size_.erase(last);
    idle_bytes_ -= bytes;
  } else {
    size_t needed = used_bytes_ + bytes;
    while (idle_bytes_ + needed > 2 * std::max(peak_bytes_, needed)) release_oldest();
    while (!(buffer = map(bytes)) && !idle_.empty()) release_oldest();
    if (!buffer) return nullptr;
  }
  in_use_[buffer] = bytes;
  used_bytes_ += bytes;
  peak_bytes_ = std::max(peak_bytes_, used_bytes_);
  return buffer;
}

void BufferPool::give_back(void* buffer) {
  std::lock_guard<std::mutex> lock(mutex_);
  size_t bytes = in_use_.extract(buffer).mapped();
  used_bytes_ -= bytes;
  by_size_.emplace(bytes, idle_.insert(idle_.end(), {buffer, bytes, Clock::now()}));
  idle_bytes_ += bytes;
  while (idle_bytes_ > kMostIdleBytes) release_oldest();
}

void BufferPool::release_stale() {
  std::lock_guard<std::mutex> lock(mutex_);
  while (!idle_.empty() && Clock::now() - idle_.front().since > kMostIdleTime) release_oldest();
}

void BufferPool::release_oldest() {
  const Idle& oldest = idle_.front();
  munmap(oldest.buffer, oldest.bytes);
  idle_bytes_ -= oldest.bytes;
  by_size_.erase(by_size_.lower_bound(oldest.bytes));
  idle_.pop_front();
}

}  // namespace hvdtf
