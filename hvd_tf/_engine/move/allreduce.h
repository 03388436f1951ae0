#pragma once

#include <functional>
#include <vector>

#include "move/kernels.h"
#include "move/pipeline.h"

namespace hvdtf {

// One tensor to reduce, in host memory.
struct Reduction {
  Dtype dtype;
  Formula formula;    // its dtype is the one on the wire
  const char* input;  // null on a rank that has joined
  char* output;       // null to discard
  size_t count;
  bool is_share = false;  // of a reducescatter: only one rank keeps the output
};

// Reduces in rank order within each host, then in host order. Calls finished(n) as soon as the
// first n outputs are complete.
void allreduce(Pipeline& pipeline, const std::vector<Reduction>& reductions,
               const std::function<void(size_t)>& finished);

}  // namespace hvdtf
