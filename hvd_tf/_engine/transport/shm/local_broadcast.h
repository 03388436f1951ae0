#pragma once

#include "kernels/cpu.h"
#include "transport/chunker.h"
#include "transport/shm/publisher.h"

namespace hvdtf {

// What one rank does to a chunk of broadcasts: the roots fill it, and the others copy it out.
class LocalBroadcast {
 public:
  LocalBroadcast(int rank, Publisher& publisher, const Broadcasts& broadcasts)
      : rank_(rank), publisher_(publisher), broadcasts_(broadcasts) {
    for (const Broadcast& each : broadcasts) bytes_ += each.bytes;
  }

  size_t bytes() const { return bytes_; }

  void fill(const Chunk& chunk, char* result) const {
    for (const auto& [span, first, place] : chunk.pieces) {
      const Broadcast& each = broadcasts_[span];
      if (each.root != rank_) continue;
      prefetch_pages(each.from + first, place.size());
      publisher_.copy(each.from + first, result + place.begin, place.size());
      if (!each.to || each.to == each.from) continue;
      write_out(each.from + first, each.to + first, place.size(), bytes_);
    }
  }

  void collect(const Chunk& chunk, const char* result) const {
    for (const auto& [span, first, place] : chunk.pieces) {
      const Broadcast& each = broadcasts_[span];
      if (!each.to || each.root == rank_) continue;
      prefetch_pages(each.to + first, place.size());
      write_out(result + place.begin, each.to + first, place.size(), bytes_);
    }
  }

 private:
  const int rank_;
  Publisher& publisher_;
  const Broadcasts& broadcasts_;
  size_t bytes_ = 0;
};

}  // namespace hvdtf
