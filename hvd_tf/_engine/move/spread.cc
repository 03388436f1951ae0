#include "move/spread.h"

#include <cstring>
#include <list>

#include "move/cpu.h"

namespace hvdtf {
namespace {

// A chunk is shared among this many sources at most, so that they copy in, and their hosts send,
// at the same time.
constexpr size_t kSourcesPerChunk = 16;

class Spread {
 public:
  static constexpr bool kPublishes = false;

  struct Piece {
    const Parcel* of;
    size_t first;
    size_t bytes;
    size_t offset;
  };
  struct Chunk {
    std::vector<Piece> pieces;
    std::vector<Range> filled;  // by host
    size_t bytes;
  };

  Spread(Pipeline& pipeline, const std::vector<Parcel>& parcels)
      : topology_(pipeline.topology), chunk_bytes_(pipeline.host.chunk_bytes()) {
    std::vector<std::vector<const Parcel*>> by_source(topology_.size);
    for (const Parcel& parcel : parcels) {
      if (parcel.bytes > 0) by_source[parcel.source].push_back(&parcel);
      bytes_ += parcel.bytes;
    }
    // In host order, so that each host fills one range of a chunk.
    for (int host = 0; host < topology_.host_count(); ++host) {
      for (int rank : topology_.hosts[host]) {
        if (!by_source[rank].empty()) queues_.push_back({host, std::move(by_source[rank]), 0, 0});
      }
    }
  }

  bool cut(Chunk& chunk) {
    if (queues_.empty()) return false;
    chunk.pieces.clear();
    chunk.filled.assign(topology_.host_count(), {0, 0});
    chunk.bytes = 0;
    size_t share = chunk_bytes_ / std::min(queues_.size(), kSourcesPerChunk);
    for (auto queue = queues_.begin(); queue != queues_.end() && chunk.bytes < chunk_bytes_;) {
      Range& filled = chunk.filled[queue->host];
      if (filled.size() == 0) filled.begin = chunk.bytes;
      take(*queue, std::min(chunk_bytes_, chunk.bytes + share), chunk);
      filled.end = chunk.bytes;
      queue = queue->next == queue->parcels.size() ? queues_.erase(queue) : std::next(queue);
    }
    return true;
  }

  void build(const Chunk& chunk, uint64_t, char* result) {
    for (const Piece& piece : chunk.pieces) {
      const Parcel& parcel = *piece.of;
      if (parcel.source != topology_.rank) continue;
      std::memcpy(result + piece.offset, parcel.from + piece.first, piece.bytes);
      if (!parcel.to || parcel.to == parcel.from) continue;
      write_out(parcel.from + piece.first, parcel.to + piece.first, piece.bytes, bytes_);
    }
  }

  void start(const Chunk& chunk, Crossing& crossing, char* result, uint64_t turn) {
    crossing.start_copy(result, chunk.bytes, turn, chunk.filled);
  }

  void merge(const Chunk&, Crossing&, char*) {}

  void collect(const Chunk& chunk, const char* result) {
    for (const Piece& piece : chunk.pieces) {
      const Parcel& parcel = *piece.of;
      if (!parcel.to || parcel.source == topology_.rank) continue;
      write_out(result + piece.offset, parcel.to + piece.first, piece.bytes, bytes_);
    }
  }

 private:
  // What one source has left to send.
  struct Queue {
    int host;
    std::vector<const Parcel*> parcels;
    size_t next;
    size_t taken;
  };

  static void take(Queue& queue, size_t until, Chunk& chunk) {
    while (queue.next < queue.parcels.size() && chunk.bytes < until) {
      const Parcel* parcel = queue.parcels[queue.next];
      size_t bytes = std::min(parcel->bytes - queue.taken, until - chunk.bytes);
      chunk.pieces.push_back({parcel, queue.taken, bytes, chunk.bytes});
      chunk.bytes += bytes;
      queue.taken += bytes;
      if (queue.taken == parcel->bytes) ++queue.next, queue.taken = 0;
    }
  }

  const Topology& topology_;
  const size_t chunk_bytes_;
  std::list<Queue> queues_;
  size_t bytes_ = 0;
};

}  // namespace

void spread(Pipeline& pipeline, const std::vector<Parcel>& parcels) {
  Spread collective(pipeline, parcels);
  pipeline.run(collective);
}

std::vector<uint64_t> gather_numbers(Pipeline& pipeline, const std::vector<uint64_t>& mine) {
  std::vector<uint64_t> all(mine.size() * pipeline.topology.size);
  std::vector<Parcel> parcels;
  for (int rank = 0; rank < pipeline.topology.size; ++rank) {
    parcels.push_back({rank, reinterpret_cast<const char*>(mine.data()),
                       reinterpret_cast<char*>(all.data() + rank * mine.size()),
                       mine.size() * sizeof(uint64_t)});
  }
  spread(pipeline, parcels);
  return all;
}

Texts gather_texts(Pipeline& pipeline, const std::string& mine) {
  std::vector<uint64_t> sizes = gather_numbers(pipeline, {mine.size()});
  Texts all(sizes.size());
  std::vector<Parcel> parcels;
  for (int rank = 0; rank < pipeline.topology.size; ++rank) {
    all[rank].resize(sizes[rank]);
    parcels.push_back({rank, mine.data(), all[rank].data(), sizes[rank]});
  }
  spread(pipeline, parcels);
  return all;
}

}  // namespace hvdtf
