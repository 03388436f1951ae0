#include "transport/shm/shm_transport.h"

#include <array>

#include "transport/shm/local_alltoall.h"
#include "transport/shm/local_broadcast.h"
#include "transport/shm/local_reduction.h"

namespace hvdtf {
namespace {
// Up to this many bytes from all ranks, everyone summing everything beats a second barrier.
constexpr size_t kTinyBytes = 64 << 10;

// The last stage runs first, since it may empty the slot that the first stage fills.
template <class Run, class Stage, class... Later>
void run_backwards(const Run& run, int64_t index, Stage& stage, Later&... later) {
  if constexpr (sizeof...(Later) > 0) run_backwards(run, index - 1, later...);
  run(stage, index);
}
}  // namespace

template <class Operations, class... Stages>
void ShmTransport::run_pipeline(const Operations& operations, Stages... stages) {
  constexpr int64_t kDepth = sizeof...(Stages);
  Chunker chunker(topology_, segment_.buffers.chunk_bytes, spans_of(operations));
  std::array<Chunk, kDepth> chunks;
  for (int64_t step = 0, count = 0;; ++step) {
    count += chunker.cut(chunks[step % kDepth]);
    auto run = [&](auto& stage, int64_t index) {
      if (index >= 0 && index < count) stage(chunks[index % kDepth]);
    };
    run_backwards(run, step, stages...);
    if (count == 0 || step == count + kDepth - 2) return;
    segment_.barrier.wait();
  }
}

void ShmTransport::allreduce(const Reductions& reductions, const JoinedRanks& joined,
                             const Progress& progress) {
  LocalReduction local(topology_, segment_, scratch_.data(), reductions, joined);
  if (local.wire_bytes() * topology_.local_size <= kTinyBytes) {
    run_pipeline(
        reductions, [&](const Chunk& chunk) { local.publish(chunk, {0, 0}); },
        [&](const Chunk& chunk) { local.reduce_whole(chunk); });
    return progress(reductions.size());
  }
  run_pipeline(
      reductions, [&](const Chunk& chunk) { local.publish(chunk, local.own_slice(chunk)); },
      [&](const Chunk& chunk) { local.reduce_and_return(chunk, local.own_slice(chunk)); },
      [&](const Chunk& chunk) {
        local.collect_returned(chunk, local.own_slice(chunk));
        progress(local.completed_by(chunk));
      });
  progress(reductions.size());
}

void ShmTransport::reducescatter(const Reductions& reductions) {
  LocalReduction local(topology_, segment_, scratch_.data(), reductions, {});
  auto own = [&](const Chunk& chunk) { return chunk.section_of(topology_.rank); };
  run_pipeline(
      reductions, [&](const Chunk& chunk) { local.publish(chunk, own(chunk)); },
      [&](const Chunk& chunk) { local.reduce_to_outputs(chunk, own(chunk)); });
}

void ShmTransport::broadcast(const Broadcasts& broadcasts) {
  const LocalBroadcast local(topology_.rank, segment_.input_publisher, broadcasts);
  run_pipeline(
      broadcasts, [&](const Chunk& chunk) { local.fill(chunk, result(0)); },
      [&](const Chunk& chunk) { local.collect(chunk, result(1)); });
}

void ShmTransport::alltoall(const Alltoall& alltoall) {
  local_alltoall(topology_, segment_, alltoall, [] {});
}

}  // namespace hvdtf
