#include "transport/staged/staged_transport.h"

#include <cstring>

namespace hvdtf {

StagedTransport::~StagedTransport() {
  if (pinned_) device_->driver.cuMemFreeHost(pinned_);
}

char* StagedTransport::pinned(size_t half) {
  if (!device_) return nullptr;
  if (!pinned_) {
    device_->driver.check(device_->driver.cuMemHostAlloc(&pinned_, 2 * kChunkBytes, 0),
                          "pinning host memory");
  }
  return pinned_ + half % 2 * kChunkBytes;
}

void StagedTransport::allreduce(const Reductions& reductions, const JoinedRanks& joined,
                                const Progress& progress) {
  stage(reductions, [&](const Reductions& on_host) { host_.allreduce(on_host, joined); });
  progress(reductions.size());
}

void StagedTransport::reducescatter(const Reductions& reductions) {
  stage(reductions, [&](const Reductions& on_host) { host_.reducescatter(on_host); });
}

void StagedTransport::broadcast(const Broadcasts& broadcasts) {
  std::vector<Operand> operands;
  for (const auto& [root, from, to, bytes] : broadcasts) {
    operands.push_back({root == topology_.rank ? from : nullptr, to, {bytes, root}});
  }
  stage(operands, [&](const Chunk& chunk, char* memory) {
    Broadcasts on_host;
    for (const auto& [span, first, place] : chunk.pieces) {
      char* bytes = memory ? memory + place.begin : nullptr;
      on_host.push_back({broadcasts[span].root, bytes, bytes, place.size()});
    }
    host_.broadcast(on_host);
  });
}

void StagedTransport::alltoall(const Alltoall& whole) {
  const size_t cell = kChunkBytes / whole.blocks.size();
  for (size_t at = 0; at < whole.largest; at += cell) {
    Alltoall part{{}, std::min(cell, whole.largest - at)};
    for (const Alltoall::Block& block : whole.blocks) {
      const size_t offset = part.blocks.size() * cell, sent = piece_size(block.sent, at, cell);
      part.blocks.push_back(
          {pinned(0) + offset, sent, pinned(1) + offset, piece_size(block.received, at, cell)});
      if (sent) device_->copy(pinned(0) + offset, block.from + at, sent);
    }
    await(device_->mark(device_->stream));
    host_.alltoall(part);
    for (size_t rank = 0; rank < part.blocks.size(); ++rank) {
      const Alltoall::Block& block = part.blocks[rank];
      char* to = whole.blocks[rank].to;
      if (to && block.received) device_->copy(to + at, block.to, block.received);
    }
  }
}

void StagedTransport::run_on_host(const Reduction& tensor,
                                  const std::function<void(const Reduction&)>& algorithm) {
  if (!device_) return algorithm(tensor);
  std::vector<char> whole(tensor.bytes());
  const Chunker::Span span{whole.size(), tensor.owner};
  stage({{tensor.input, nullptr, span}}, [&](const Chunk& chunk, char* memory) {
    std::memcpy(&whole[chunk.pieces[0].first], memory, chunk.pieces[0].place.size());
  });
  algorithm({tensor.dtype, tensor.formula, whole.data(), whole.data(), tensor.count});
  stage({{nullptr, tensor.output, span}}, [&](const Chunk& chunk, char* memory) {
    std::memcpy(memory, &whole[chunk.pieces[0].first], chunk.pieces[0].place.size());
  });
}

void StagedTransport::await(const Device::Event& event) const {
  if (event) device_->await(event, [&] { fault_.check(); });
}

void StagedTransport::stage(const Reductions& reductions,
                            const std::function<void(const Reductions&)>& reduce) {
  std::vector<Operand> operands;
  for (const Reduction& r : reductions)
    operands.push_back({r.input, r.output, {r.bytes(), r.owner}});
  stage(operands, [&](const Chunk& chunk, char* memory) {
    Reductions on_host;
    for (const auto& [span, first, place] : chunk.pieces) {
      const Reduction& whole = reductions[span];
      char* bytes = memory ? memory + place.begin : nullptr;
      on_host.push_back({whole.dtype, whole.formula, whole.input ? bytes : nullptr,
                         whole.output ? bytes : nullptr, place.size() / kDtypes[whole.dtype].size,
                         whole.owner});
    }
    reduce(on_host);
  });
}

// One stream orders each half of the pinned memory: a chunk's copy in is queued after the copy
// out of the chunk that last used that half.
void StagedTransport::stage(const std::vector<Operand>& operands, const Exchange& exchange) {
  std::vector<Chunker::Span> spans;
  for (const Operand& operand : operands) spans.push_back(operand.span);
  Chunker chunker(topology_, kChunkBytes, spans);
  std::vector<Chunk> chunks;
  for (Chunk chunk; chunker.cut(chunk);) chunks.push_back(chunk);

  auto fetch = [&](size_t index) -> Device::Event {
    if (index == chunks.size() || !device_) return nullptr;
    for (const auto& [span, first, place] : chunks[index].pieces) {
      const char* from = operands[span].from;
      if (from) device_->copy(pinned(index) + place.begin, from + first, place.size());
    }
    return device_->mark(device_->stream);
  };
  Device::Event fetched = fetch(0);
  for (size_t index = 0; index < chunks.size(); ++index) {
    Device::Event next = fetch(index + 1);
    await(fetched);
    exchange(chunks[index], pinned(index));
    for (const auto& [span, first, place] : chunks[index].pieces) {
      char* to = operands[span].to;
      if (to) device_->copy(to + first, pinned(index) + place.begin, place.size());
    }
    fetched = next;
  }
}

}  // namespace hvdtf
