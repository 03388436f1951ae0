// The argument of the dot-product kernel, which both the host and the device compile.
#pragma once

#include "gpu/pack_table.h"

namespace hvdtf::dot_kernel {

// Pairs go in the order (0, 0), (1, 0), (1, 1), (2, 0), and so on.
constexpr unsigned pair_count(unsigned vectors) { return vectors * (vectors + 1) / 2; }

// Adds the dot product of each pair of vectors to that pair's partial sums, of which each thread
// has its own. That needs no atomics, so the result is the same in every run.
struct Table {
  pack_kernel::Type type;
  unsigned blocks_per_pair;
  const char* vectors;
  unsigned stride;  // from one vector to the next, in bytes
  unsigned count;
  double* sums;
};

}  // namespace hvdtf::dot_kernel
