#pragma once

#include "transport/chunker.h"
#include "transport/shm/segment.h"

namespace hvdtf {

// What one rank does to a chunk when its host's ranks reduce it. Each rank owns a range of the
// chunk: it publishes the rest, reduces its own range in rank order, and collects the others'.
class LocalReduction {
 public:
  // `scratch` is a chunk of private memory.
  LocalReduction(const Topology& topology, SharedSegment& segment, char* scratch,
                 const Reductions& reductions, const JoinedRanks& joined);

  size_t wire_bytes() const { return wire_bytes_; }
  Range own_slice(const Chunk& chunk) const {
    return chunk.all().slice(topology_.local_rank, topology_.local_size);
  }

  // Writes to this rank's slot what the other ranks will read in the next step.
  void publish(const Chunk& chunk, Range own);

  // These read the slots of the step before.
  // On the only host: writes the outputs.
  void reduce_to_outputs(const Chunk& chunk, Range own);
  // The same, and overwrites that range of each peer's slot with the sum.
  void reduce_and_return(const Chunk& chunk, Range own);
  // Among several hosts: writes the host's partial result.
  void reduce_partially(const Chunk& chunk, Range own, char* result);
  // On the only host, after every rank has published the whole chunk.
  void reduce_whole(const Chunk& chunk);

  // Reduces partial results of a range, which start at `partials`, into `result`. `sizes` has the
  // ranks that each stands for. Only a final result is scaled.
  void reduce_hosts(const Chunk& chunk, Range range, const std::vector<const char*>& partials,
                    const std::vector<int>& sizes, bool is_final, char* result);

  // Copies a range of the result to the outputs.
  void collect(const Chunk& chunk, Range range, const char* result);
  // The same for the sums that the peers have returned to this step's slot.
  void collect_returned(const Chunk& chunk, Range own);
  // In an allreduce: how many reductions end in or before this chunk.
  size_t completed_by(const Chunk& chunk) const;

 private:
  struct Part;
  template <class Visit>
  void for_each_part(const Chunk& chunk, Range range, Visit visit) const;
  void point_at_ranks(const Part& part, bool own_is_published);
  // Returns the sum as it travels.
  const char* reduce_to_output(const Part& part);

  const Topology& topology_;
  SharedSegment& segment_;
  char* const scratch_;
  const Reductions& reductions_;
  std::vector<int> contributors_;  // the local ranks that have not joined
  std::vector<const char*> sources_;
  size_t wire_bytes_ = 0;
};

}  // namespace hvdtf
