#include "transport/chunker.h"

namespace hvdtf {

Range Chunk::section_of(int rank) const {
  for (const Section& section : sections) {
    if (section.rank == rank) return section.place;
  }
  return {0, 0};
}

Chunker::Chunker(const Topology& topology, size_t chunk_bytes, const std::vector<Span>& spans,
                 size_t smallest_section)
    : chunk_bytes_(chunk_bytes), smallest_section_(smallest_section) {
  items_.reserve(spans.size());
  for (size_t i = 0; i < spans.size(); ++i) {
    if (spans[i].bytes > 0) items_.push_back({i, spans[i].bytes, spans[i].rank});
  }
  auto by_host = [&](const Item& a, const Item& b) {
    return a.rank != b.rank && topology.host_order(a.rank) < topology.host_order(b.rank);
  };
  if (!std::is_sorted(items_.begin(), items_.end(), by_host)) {
    std::stable_sort(items_.begin(), items_.end(), by_host);
  }
  for (size_t i = 0; i < items_.size(); ++i) {
    if (i == 0 || items_[i].rank != items_[i - 1].rank) queues_.push_back({i, i, 0});
    ++queues_.back().end;
  }
  unfinished_ = queues_.size();
}

bool Chunker::cut(Chunk& chunk) {
  if (is_exhausted()) return false;
  chunk.pieces.clear();
  chunk.sections.clear();
  chunk.bytes = 0;
  const size_t share = std::max(smallest_section_, chunk_bytes_ / unfinished_ / 16 * 16);
  // A chunk never wraps around the queues, so that each host's sections are adjacent.
  do {
    for (; next_queue_ < queues_.size() && chunk.bytes < chunk_bytes_; ++next_queue_) {
      take(queues_[next_queue_], std::min(chunk_bytes_, chunk.bytes + share), chunk);
    }
    next_queue_ %= queues_.size();
  } while (chunk.bytes == 0);
  return true;
}

void Chunker::take(Queue& queue, size_t until, Chunk& chunk) {
  if (queue.next == queue.end) return;
  Chunk::Section section{items_[queue.next].rank, {chunk.bytes, 0}};
  while (queue.next < queue.end && chunk.bytes < until) {
    const Item& item = items_[queue.next];
    const size_t bytes = std::min(item.bytes - queue.taken, until - chunk.bytes);
    chunk.pieces.push_back({item.span, queue.taken, {chunk.bytes, chunk.bytes + bytes}});
    chunk.bytes += aligned(bytes);
    queue.taken += bytes;
    if (queue.taken == item.bytes) ++queue.next, queue.taken = 0;
  }
  section.place.end = chunk.bytes;
  chunk.sections.push_back(section);
  unfinished_ -= queue.next == queue.end;
}

std::vector<Chunker::Span> spans_of(const Reductions& reductions) {
  std::vector<Chunker::Span> spans;
  spans.reserve(reductions.size());
  for (const Reduction& each : reductions) spans.push_back({each.wire_bytes(), each.owner});
  return spans;
}

std::vector<Chunker::Span> spans_of(const Broadcasts& broadcasts) {
  std::vector<Chunker::Span> spans;
  spans.reserve(broadcasts.size());
  for (const Broadcast& each : broadcasts) spans.push_back({each.bytes, each.root});
  return spans;
}

}  // namespace hvdtf
