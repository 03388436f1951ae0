#pragma once

#include "transport/shm/segment.h"
#include "transport/transport.h"

namespace hvdtf {

// Moves host memory between ranks that are all on one host.
//
// Chunks pass through a pipeline, one stage in each step, with a barrier between steps:
//
//   step      0          1          2          3          4
//   chunk A   publish -> reduce  -> collect
//   chunk B              publish -> reduce  -> collect
//   chunk C                         publish -> reduce  -> collect
//
//   publish   input, except this rank's slice  ->  this rank's slot
//   reduce    that slice of every rank's slot  ->  the output, and the same places in those slots
//   collect   the other slices of its own slot ->  the output
//
// So a core writes only cache lines that it has just read, and each line carries bytes on both of
// its trips between two cores. A separate buffer for the sums would take four trips.
//
// A reducescatter has no collect stage. A broadcast fills the result buffer, then collects.
class ShmTransport : public Transport {
 public:
  ShmTransport(const Topology& topology, SharedSegment& segment)
      : topology_(topology), segment_(segment), scratch_(segment.buffers.chunk_bytes) {}

  void allreduce(const Reductions&, const JoinedRanks&, const Progress&) override;
  void reducescatter(const Reductions&) override;
  void broadcast(const Broadcasts&) override;
  void alltoall(const Alltoall&) override;

 private:
  template <class Operations, class... Stages>
  void run_pipeline(const Operations& operations, Stages... stages);
  // Two result buffers take turns: one is written while the last step's is read.
  char* result(int steps_ago) const {
    return segment_.buffers.result((segment_.barrier.step() - steps_ago) % 2);
  }

  const Topology& topology_;
  SharedSegment& segment_;
  std::vector<char> scratch_;
};

}  // namespace hvdtf
