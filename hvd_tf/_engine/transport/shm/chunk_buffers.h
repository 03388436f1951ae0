#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace hvdtf {

// The buffers in shared memory that chunks pass through, each the size of one chunk.
class ChunkBuffers {
 public:
  // The most bytes that a host has on their way through the network.
  static constexpr size_t kWindowBytes = 8 << 20;
  static constexpr size_t kMostResults = 256;

  ChunkBuffers(char* memory, int ranks_here, int largest_host, bool has_other_hosts)
      // Sized for the cache, and shrunk on large hosts to keep the segment under 32 MiB.
      : chunk_bytes(std::min<size_t>(256 << 10, (8 << 20) / largest_host / 4096 * 4096)),
        result_count(has_other_hosts ? kWindowBytes / chunk_bytes : 2),
        memory_(memory),
        slot_count_(2 * ranks_here) {}

  size_t total_bytes() const { return (slot_count_ + result_count) * chunk_bytes; }

  // A rank writes its slot during one step, and the others read it during the next, when each
  // may also overwrite what it alone reads. Two slots take turns, so that the rank rewrites none
  // that a peer still uses.
  char* slot(int local_rank, uint64_t step) const {
    return memory_ + (2 * local_rank + step % 2) * chunk_bytes;
  }
  // The ranks fill a result together, each its own part.
  char* result(size_t index) const { return memory_ + (slot_count_ + index) * chunk_bytes; }

  const size_t chunk_bytes;
  const size_t result_count;

 private:
  char* const memory_;
  const size_t slot_count_;
};

}  // namespace hvdtf
