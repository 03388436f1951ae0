#include "gpu/staged.h"

#include <cstring>

#include "move/adasum.h"

namespace hvdtf {

Staged::Staged(Device* device, Pipeline& pipeline) : device_(device), pipeline_(pipeline) {
  if (!device) return;
  device->driver.check(device->driver.cuMemHostAlloc(&pinned_, 2 * kChunkBytes, 0),
                       "pinning host memory");
}

Staged::~Staged() {
  if (device_) device_->driver.cuMemFreeHost(pinned_);
}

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

void Staged::swap(const Swap& whole) {
  const size_t cell = kChunkBytes / whole.blocks.size();
  for (size_t at = 0; at < whole.largest; at += cell) {
    Swap part{{}, std::min(cell, whole.largest - at)};
    for (const Swap::Block& block : whole.blocks) {
      char* out = pinned_ + part.blocks.size() * cell;
      part.blocks.push_back({out, Range{at, at + cell}.within({0, block.sent}).size(),
                             out + kChunkBytes,
                             Range{at, at + cell}.within({0, block.received}).size()});
      if (part.blocks.back().sent) copy(out, block.from + at, part.blocks.back().sent);
    }
    await(device_->mark(device_->stream));
    swap_blocks(pipeline_, part);
    for (size_t rank = 0; rank < part.blocks.size(); ++rank) {
      const Swap::Block& block = part.blocks[rank];
      char* to = whole.blocks[rank].to;
      if (to && block.received) copy(to + at, block.to, block.received);
    }
  }
}

void Staged::adasum(const Reduction& reduction) {
  if (!device_) return hvdtf::adasum(pipeline_, reduction);
  std::vector<char> whole(reduction.count * kDtypes[reduction.dtype].size);
  stage({{reduction.input, nullptr, whole.size()}}, [&](const Chunk& chunk) {
    std::memcpy(&whole[chunk[0].first], chunk[0].pinned, chunk[0].bytes);
  });
  hvdtf::adasum(pipeline_,
                {reduction.dtype, reduction.formula, whole.data(), whole.data(), reduction.count});
  stage({{nullptr, reduction.output, whole.size()}}, [&](const Chunk& chunk) {
    std::memcpy(chunk[0].pinned, &whole[chunk[0].first], chunk[0].bytes);
  });
}

std::vector<Staged::Chunk> Staged::cut(const std::vector<Span>& spans) const {
  std::vector<Chunk> chunks;
  size_t used = kChunkBytes;
  for (size_t span = 0; span < spans.size(); ++span) {
    for (size_t at = 0, bytes; at < spans[span].bytes; at += bytes) {
      if (used == kChunkBytes) chunks.emplace_back(), used = 0;
      bytes = std::min(spans[span].bytes - at, kChunkBytes - used);
      char* place = pinned_ ? pinned_ + chunks.size() % 2 * kChunkBytes + used : nullptr;
      chunks.back().push_back({span, at, bytes, place});
      used += (bytes + 15) / 16 * 16;  // aligned for any dtype
    }
  }
  return chunks;
}

void Staged::copy(char* to, const char* from, size_t bytes) const {
  device_->driver.check(device_->driver.cuMemcpyAsync(to, from, bytes, device_->stream), "staging");
}

void Staged::await(const Device::Event& event) const {
  if (event) device_->await(event, [&] { pipeline_.host.board().fault.check(); });
}

// One stream orders each half of the pinned memory: a chunk's copy in is queued after the copy
// out of the chunk that last used that half.
void Staged::stage(const std::vector<Span>& spans,
                   const std::function<void(const Chunk&)>& exchange) {
  const std::vector<Chunk> chunks = cut(spans);
  auto fetch = [&](size_t index) -> Device::Event {
    if (index == chunks.size() || !device_) return nullptr;
    for (const Piece& piece : chunks[index]) {
      const char* from = spans[piece.span].from;
      if (from) copy(piece.pinned, from + piece.first, piece.bytes);
    }
    return device_->mark(device_->stream);
  };
  Device::Event fetched = fetch(0);
  for (size_t index = 0; index < chunks.size(); ++index) {
    Device::Event next = fetch(index + 1);
    await(fetched);
    exchange(chunks[index]);
    for (const Piece& piece : chunks[index]) {
      char* to = spans[piece.span].to;
      if (to) copy(to + piece.first, piece.pinned, piece.bytes);
    }
    fetched = next;
  }
}

}  // namespace hvdtf
