#pragma once

#include "move/allreduce.h"

namespace hvdtf {

// Merges neighbouring ranks, then neighbouring pairs, and so on, each time as
//   a * (1 - a.b / (2 |a|^2)) + b * (1 - a.b / (2 |b|^2)).
// One without a partner waits for the next level. It computes in float64, and does not compress.
void adasum(Pipeline& pipeline, const Reduction& tensor);

}  // namespace hvdtf
