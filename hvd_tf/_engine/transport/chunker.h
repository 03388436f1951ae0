#pragma once

#include <vector>

#include "transport/transport.h"
#include "util/range.h"

namespace hvdtf {

// Bytes of several tensors, side by side in one buffer.
struct Chunk {
  struct Piece {
    size_t span;   // an index into what the Chunker was given
    size_t first;  // in that span, in bytes
    Range place;   // in the chunk
  };
  // The pieces that belong to one rank, as their root or their owner.
  struct Section {
    int rank;
    Range place;
  };

  Range all() const { return {0, bytes}; }
  Range section_of(int rank) const;

  std::vector<Piece> pieces;
  std::vector<Section> sections;  // host by host
  size_t bytes;
};

// Cuts spans of bytes into chunks, between elements of any dtype. Each rank's spans keep their
// order. Different ranks' spans share each chunk, so that they copy and send at the same time.
class Chunker {
 public:
  struct Span {
    size_t bytes;
    int rank;  // or Reduction::kEveryRank
  };

  // With smaller sections, the cost of each copy and message would outweigh its bytes.
  static constexpr size_t kSmallestSection = 4 << 10;

  Chunker(const Topology& topology, size_t chunk_bytes, const std::vector<Span>& spans,
          size_t smallest_section = kSmallestSection);

  bool is_exhausted() const { return unfinished_ == 0; }
  // Overwrites the chunk with the next one, if there is one.
  bool cut(Chunk& chunk);

 private:
  struct Item {
    size_t span;
    size_t bytes;
    int rank;
  };
  // One rank's items that have not been cut whole.
  struct Queue {
    size_t next;
    size_t end;
    size_t taken;  // bytes of the next item
  };

  void take(Queue& queue, size_t until, Chunk& chunk);

  const size_t chunk_bytes_;
  const size_t smallest_section_;
  std::vector<Item> items_;
  std::vector<Queue> queues_;
  size_t next_queue_ = 0;
  size_t unfinished_ = 0;  // queues
};

// The spans of the bytes that travel.
std::vector<Chunker::Span> spans_of(const Reductions& reductions);
std::vector<Chunker::Span> spans_of(const Broadcasts& broadcasts);

}  // namespace hvdtf
