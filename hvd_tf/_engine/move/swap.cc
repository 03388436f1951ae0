#include "move/swap.h"

#include <cstring>
#include <utility>

#include "move/cpu.h"

namespace hvdtf {
namespace {

// MPI counts bytes in an int.
constexpr size_t kLargestMessage = 1 << 30;

// Divides each rank's slot into a cell for every other rank of the host.
class Cells {
 public:
  explicit Cells(const Pipeline& pipeline)
      : host_(pipeline.host),
        ranks_(pipeline.topology.local_size),
        bytes(host_.chunk_bytes() / std::max(1, ranks_ - 1) / 64 * 64) {}

  char* between(int sender, int receiver, uint64_t step) const {
    return host_.slot(sender, step) + (receiver - sender - 1 + ranks_) % ranks_ * bytes;
  }

 private:
  const Host& host_;
  const int ranks_;

 public:
  const size_t bytes;
};

size_t part(size_t total, size_t first, size_t most) {
  return Range{first, first + most}.within({0, total}).size();
}

void post_to_other_hosts(Pipeline& pipeline, const Swap& swap) {
  const Topology& topology = pipeline.topology;
  for (int distance = 1; distance < topology.host_count(); ++distance) {
    for (int rank : topology.hosts[(topology.host + distance) % topology.host_count()]) {
      const Swap::Block& block = swap.blocks[rank];
      block.require_room();
      for (size_t at = 0; at < block.received; at += kLargestMessage) {
        pipeline.direct.receive_from_rank(block.to + at, part(block.received, at, kLargestMessage),
                                          rank, Transfers::kBlock);
      }
      for (size_t at = 0; at < block.sent; at += kLargestMessage) {
        pipeline.direct.send_to_rank(block.from + at, part(block.sent, at, kLargestMessage), rank,
                                     Transfers::kBlock);
      }
    }
  }
}

void scatter_on_one_host(Pipeline& pipeline, const Reduction* shares) {
  const int me = pipeline.topology.rank, size = pipeline.topology.size;
  const Cells cells(pipeline);
  const Reduction& own = shares[me];
  const Dtype wire = own.formula.dtype;
  const size_t most = cells.bytes / kDtypes[wire].size, stride = kDtypes[own.dtype].size;
  std::vector<const char*> sources(size);
  char* const scratch = pipeline.scratch.data();
  for (size_t at = 0; at < shares[0].count; at += most) {
    const uint64_t step = pipeline.host.step();
    for (int rank = 0; rank < size; ++rank) {
      const size_t count = part(shares[rank].count, at, most);
      if (rank == me || count == 0) continue;
      convert(own.dtype, shares[rank].input + at * stride, wire, cells.between(me, rank, step),
              count);
    }
    pipeline.host.finish_step();
    const size_t count = part(own.count, at, most);
    if (!own.output || count == 0) continue;
    for (int rank = 0; rank < size; ++rank) {
      sources[rank] = rank == me ? own.input + at * stride : cells.between(rank, me, step);
    }
    if (wire == own.dtype) {
      reduce(own.formula, sources.data(), size, scratch, count);
      write_out(scratch, own.output + at * stride, count * stride, own.count * stride);
      continue;
    }
    convert(own.dtype, std::exchange(sources[me], scratch), wire, scratch, count);
    reduce(own.formula, sources.data(), size, scratch, count);
    convert(wire, scratch, own.dtype, own.output + at * stride, count);
  }
}

}  // namespace

void swap_blocks(Pipeline& pipeline, const Swap& swap) {
  const Topology& topology = pipeline.topology;
  const std::vector<int>& neighbours = topology.hosts[topology.host];
  const int me = topology.local_rank;
  const Cells cells(pipeline);
  const size_t whole = swap.largest * topology.size;
  post_to_other_hosts(pipeline, swap);
  for (size_t at = 0; at < swap.largest; at += cells.bytes) {
    const uint64_t step = pipeline.host.step();
    for (int peer = 0; peer < topology.local_size; ++peer) {
      const Swap::Block& block = swap.blocks[neighbours[peer]];
      const size_t bytes = part(block.sent, at, cells.bytes);
      if (bytes == 0 || (peer == me && !block.to)) continue;
      if (peer == me) {
        write_out(block.from + at, block.to + at, bytes, whole);
      } else {
        std::memcpy(cells.between(me, peer, step), block.from + at, bytes);
      }
    }
    pipeline.host.finish_step();
    for (int peer = 0; peer < topology.local_size; ++peer) {
      const Swap::Block& block = swap.blocks[neighbours[peer]];
      const size_t bytes = part(block.received, at, cells.bytes);
      if (bytes == 0 || peer == me || !block.to) continue;
      write_out(cells.between(peer, me, step), block.to + at, bytes, whole);
    }
    pipeline.direct.done();  // keeps the network busy
  }
  pipeline.direct.wait(pipeline.host.board().fault);
}

void reducescatter(Pipeline& pipeline, const std::vector<Reduction>& shares) {
  // Between hosts, reducing within each first saves more than sending only the shares would.
  if (pipeline.topology.host_count() > 1) return allreduce(pipeline, shares, [](size_t) {});
  for (size_t first = 0; first < shares.size(); first += pipeline.topology.size) {
    scatter_on_one_host(pipeline, &shares[first]);
  }
}

}  // namespace hvdtf
