// Movements in which each rank gets something else: those behind alltoall and reducescatter.
#pragma once

#include <vector>

#include "move/allreduce.h"

namespace hvdtf {

struct Swap {
  // What this rank trades with one peer.
  struct Block {
    // For transports that cannot discard what arrives.
    void require_room() const {
      if (!to && received > 0) throw Error(HVDTF_ENDED, "out of memory for the output of alltoall");
    }

    const char* from;
    size_t sent;
    char* to;  // null to discard
    size_t received;
  };

  std::vector<Block> blocks;  // by rank
  size_t largest;             // of any rank's blocks, so the same on all
};

// Between hosts, every rank sends its own blocks: a leader could not make them fewer bytes.
void swap_blocks(Pipeline& pipeline, const Swap& swap);

// Takes each tensor's shares, in rank order.
void reducescatter(Pipeline& pipeline, const std::vector<Reduction>& shares);

}  // namespace hvdtf
