// Turns requests into the movements that transports know: reductions, parcels and swaps.
#pragma once

#include <vector>

#include "move/allreduce.h"
#include "move/spread.h"
#include "move/swap.h"
#include "order/request.h"

namespace hvdtf {

// In order: one for each tensor of an allreduce, and one for each rank's share of a reducescatter.
std::vector<Reduction> plan_reductions(const Requests& requests, const Topology& topology);

// These are collectives themselves: the ranks trade the sizes that only they know, then allocate
// outputs.
std::vector<Parcel> plan_parcels(const Requests& broadcasts_and_allgathers, Pipeline& pipeline);
Swap plan_swap(Request& alltoall, Pipeline& pipeline);

}  // namespace hvdtf
