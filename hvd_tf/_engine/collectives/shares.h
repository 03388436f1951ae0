#pragma once

#include "util/range.h"
#include "util/topology.h"

namespace hvdtf {

// How the sharded optimizer divides a flat tensor among the ranks of a host.
//
// A vectorized update can round the last elements of a share differently from the rest. So that
// replicas keep the same bits, all hosts cut alike: into a share for each rank of the smallest.
struct Shares {
  // In elements. Frameworks want tensors that are aligned to 64 bytes.
  static constexpr size_t kAlignment = 64;

  explicit Shares(const Topology& topology) : count(topology.local_size) {
    for (const std::vector<int>& ranks : topology.hosts) count = std::min<int>(count, ranks.size());
  }

  // The elements of a local rank. No share is larger than the first.
  Range of(int local_rank, size_t elements) const {
    const size_t each = (elements + count * kAlignment - 1) / (count * kAlignment) * kAlignment;
    return {std::min(elements, each * local_rank), std::min(elements, each * (local_rank + 1))};
  }

  int count;
};

}  // namespace hvdtf
