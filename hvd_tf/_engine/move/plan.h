// Turns requests into the two movements that transports know: reductions and parcels.
#pragma once

#include <vector>

#include "move/allreduce.h"
#include "move/spread.h"
#include "order/request.h"

namespace hvdtf {

using Requests = std::vector<Request*>;

// One for each tensor of each request, in order.
std::vector<Reduction> plan_reductions(const Requests& allreduces, int size);

// A collective itself: the ranks trade the sizes that only they know, then allocate outputs.
std::vector<Parcel> plan_parcels(const Requests& broadcasts_and_allgathers, Pipeline& pipeline);

}  // namespace hvdtf
