#pragma once

#include "collectives/collective.h"

namespace hvdtf {

// Merges neighbouring ranks, then neighbouring pairs, and so on, each time as
//   a * (1 - a.b / (2 |a|^2)) + b * (1 - a.b / (2 |b|^2)).
// A rank without a partner waits for the next level. It computes in float64, and does not compress.
// The tensor is in host memory.
void adasum(const Context& context, const Reduction& tensor);

}  // namespace hvdtf
