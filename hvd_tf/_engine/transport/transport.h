// What the collectives ask of a transport: a few ways to move bytes between the ranks of a set.
#pragma once

#include <functional>
#include <vector>

#include "kernels/reduce.h"
#include "util/range.h"
#include "util/topology.h"

namespace hvdtf {

// One tensor to reduce, or one rank's rows of it.
struct Reduction {
  static constexpr int kEveryRank = -1;

  size_t bytes() const { return count * kDtypes[dtype].size; }
  size_t wire_bytes() const { return count * kDtypes[formula.dtype].size; }
  // One rank's share of the bytes.
  Range slice(int rank, int ranks) const { return Range{0, bytes()}.slice(rank, ranks); }

  Dtype dtype;
  Formula formula;    // its dtype is the one on the wire
  const char* input;  // null on a rank that has joined
  char* output;       // null to discard
  size_t count;
  int owner = kEveryRank;               // the rank that gets the output
  bool is_discarded_somewhere = false;  // some rank has no output, though none has joined
};

// Bytes that one rank has and every rank gets.
struct Broadcast {
  int root;
  const char* from;  // read on the root only
  char* to;          // null to discard
  size_t bytes;
};

// A block for each pair of ranks. With empty blocks for all others, it is a send or a receive.
struct Alltoall {
  struct Block {
    const char* from;
    size_t sent;
    char* to;  // null to discard
    size_t received;
  };

  std::vector<Block> blocks;  // by peer
  size_t largest;             // of any rank's blocks, so the same on all
};

using Reductions = std::vector<Reduction>;
using Broadcasts = std::vector<Broadcast>;

// Every rank of the set makes the same calls in the same order, with the same sizes. A transport
// for the GPU returns once its work is queued on the device's stream.
//
// Raising the set's Fault, from any thread, cancels the call that is running: it throws. A
// transport is bound to one Topology, so a set whose members change aborts it and makes another.
class Transport {
 public:
  // Takes the number of leading reductions whose outputs are complete.
  using Progress = std::function<void(size_t)>;

  virtual ~Transport() = default;

  virtual void allreduce(
      const Reductions&, const JoinedRanks&, const Progress& = [](size_t) {}) = 0;
  // A tensor gives one reduction for each rank as the owner, in order, with adjacent inputs.
  virtual void reducescatter(const Reductions&) = 0;
  virtual void broadcast(const Broadcasts&) = 0;
  // A tensor gives one broadcast from each rank that has bytes, in order, with adjacent outputs.
  virtual void allgather(const std::vector<Broadcasts>& tensors, const JoinedRanks&) {
    Broadcasts all;
    for (const Broadcasts& parts : tensors) all.insert(all.end(), parts.begin(), parts.end());
    broadcast(all);
  }
  virtual void alltoall(const Alltoall&) = 0;
  // Several, each of which stays within a host.
  virtual void alltoalls(const std::vector<Alltoall>& all) {
    for (const Alltoall& each : all) alltoall(each);
  }

  // For a transport that has an Adasum of its own. Returns the tensors that it leaves to
  // run_on_host(). `host` is for host memory.
  virtual Reductions adasum(const Reductions& tensors, const JoinedRanks&, Transport& /*host*/) {
    return tensors;
  }
  // Runs an algorithm that reads and writes the tensor with the CPU.
  virtual void run_on_host(const Reduction& tensor,
                           const std::function<void(const Reduction&)>& algorithm) {
    algorithm(tensor);
  }
  // After a fault: gives up whatever the underlying library still has in flight.
  virtual void abort() {}
};

}  // namespace hvdtf
