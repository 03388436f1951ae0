#include "gpu/staged.h"

namespace hvdtf {

Staged::Staged(Device& device, Pipeline& pipeline) : device_(device), pipeline_(pipeline) {
  device.driver.check(device.driver.cuMemHostAlloc(&pinned_, 2 * kChunkBytes, 0),
                      "pinning host memory");
}

Staged::~Staged() { device_.driver.cuMemFreeHost(pinned_); }

void Staged::allreduce(const std::vector<Reduction>& reductions) {
  std::vector<Span> spans;
  for (const Reduction& r : reductions) {
    spans.push_back({r.input, r.output, r.count * kDtypes[r.dtype].size});
  }
  stage(spans, [&](const Chunk& chunk) {
    std::vector<Reduction> on_host;
    for (const Piece& piece : chunk) {
      const Reduction& whole = reductions[piece.span];
      on_host.push_back({whole.dtype, whole.formula, piece.pinned, piece.pinned,
                         piece.bytes / kDtypes[whole.dtype].size});
    }
    hvdtf::allreduce(pipeline_, on_host, [](size_t) {});
  });
}

void Staged::spread(const std::vector<Parcel>& parcels) {
  std::vector<Span> spans;
  for (const Parcel& p : parcels) {
    spans.push_back({p.source == pipeline_.topology.rank ? p.from : nullptr, p.to, p.bytes});
  }
  stage(spans, [&](const Chunk& chunk) {
    std::vector<Parcel> on_host;
    for (const Piece& piece : chunk) {
      on_host.push_back({parcels[piece.span].source, piece.pinned, piece.pinned, piece.bytes});
    }
    hvdtf::spread(pipeline_, on_host);
  });
}

std::vector<Staged::Chunk> Staged::cut(const std::vector<Span>& spans) const {
  std::vector<Chunk> chunks;
  size_t used = kChunkBytes;
  for (size_t span = 0; span < spans.size(); ++span) {
    for (size_t at = 0, bytes; at < spans[span].bytes; at += bytes) {
      if (used == kChunkBytes) chunks.emplace_back(), used = 0;
      bytes = std::min(spans[span].bytes - at, kChunkBytes - used);
      chunks.back().push_back({span, at, bytes, pinned_ + chunks.size() % 2 * kChunkBytes + used});
      used += (bytes + 15) / 16 * 16;  // aligned for any dtype
    }
  }
  return chunks;
}

void Staged::copy(char* to, const char* from, size_t bytes) const {
  device_.driver.check(device_.driver.cuMemcpyAsync(to, from, bytes, device_.stream), "staging");
}

// One stream orders each half of the pinned memory: a chunk's copy in is queued after the copy
// out of the chunk that last used that half.
void Staged::stage(const std::vector<Span>& spans,
                   const std::function<void(const Chunk&)>& exchange) {
  const std::vector<Chunk> chunks = cut(spans);
  auto fetch = [&](size_t index) -> Device::Event {
    if (index == chunks.size()) return nullptr;
    for (const Piece& piece : chunks[index]) {
      const char* from = spans[piece.span].from;
      if (from) copy(piece.pinned, from + piece.first, piece.bytes);
    }
    return device_.mark(device_.stream);
  };
  Device::Event fetched = fetch(0);
  for (size_t index = 0; index < chunks.size(); ++index) {
    Device::Event next = fetch(index + 1);
    device_.await(fetched, [&] { pipeline_.host.board().fault.check(); });
    exchange(chunks[index]);
    for (const Piece& piece : chunks[index]) {
      char* to = spans[piece.span].to;
      if (to) copy(to + piece.first, piece.pinned, piece.bytes);
    }
    fetched = next;
  }
}

}  // namespace hvdtf
