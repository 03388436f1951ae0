#include "transport/shm/local_alltoall.h"

#include "kernels/cpu.h"
#include "util/range.h"

namespace hvdtf {

void local_alltoall(const Topology& topology, SharedSegment& segment, const Alltoall& alltoall,
                    const std::function<void()>& after_step) {
  const std::vector<int>& ranks = topology.hosts[topology.host];
  const int me = topology.local_rank, size = topology.local_size;
  // Each rank's slot has a cell for every other rank of the host.
  const size_t cell_bytes = segment.buffers.chunk_bytes / std::max(1, size - 1) / 64 * 64;
  const size_t whole = alltoall.largest * topology.size;
  for (size_t at = 0; at < alltoall.largest; at += cell_bytes) {
    auto cell = [&, step = segment.barrier.step()](int sender, int receiver) {
      return segment.buffers.slot(sender, step) +
             (receiver - sender - 1 + size) % size * cell_bytes;
    };
    for (int peer = 0; peer < size; ++peer) {
      const Alltoall::Block& block = alltoall.blocks[ranks[peer]];
      const size_t bytes = piece_size(block.sent, at, cell_bytes);
      if (bytes > 0) prefetch_pages(block.from + at, bytes);
      if (bytes > 0 && peer != me)
        segment.input_publisher.copy(block.from + at, cell(me, peer), bytes);
    }
    segment.barrier.wait_after([&] {
      const Alltoall::Block& own = alltoall.blocks[topology.rank];
      const size_t bytes = piece_size(own.sent, at, cell_bytes);
      if (bytes > 0 && own.to) write_out(own.from + at, own.to + at, bytes, whole);
    });
    for (int peer = 0; peer < size; ++peer) {
      const Alltoall::Block& block = alltoall.blocks[ranks[peer]];
      const size_t bytes = piece_size(block.received, at, cell_bytes);
      if (bytes == 0 || peer == me || !block.to) continue;
      write_out(cell(peer, me), block.to + at, bytes, whole);
    }
    after_step();
  }
}

}  // namespace hvdtf
