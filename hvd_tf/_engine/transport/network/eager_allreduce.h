#pragma once

#include "transport/shm/segment.h"

namespace hvdtf {

// Finishes allreduces whose inputs came with the agreement. The leader, which alone has `inputs`,
// reduces them to the same bits as NetworkTransport would, and shares the results with its host.
void eager_allreduce(const Topology& topology, SharedSegment& segment, const Requests& requests,
                     const EagerInputs* inputs);

}  // namespace hvdtf
