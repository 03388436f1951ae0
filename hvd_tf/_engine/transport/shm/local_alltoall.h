#pragma once

#include "transport/shm/segment.h"
#include "transport/transport.h"

namespace hvdtf {

// Moves the blocks between ranks of this host, and calls after_step() as it goes.
void local_alltoall(const Topology& topology, SharedSegment& segment, const Alltoall& alltoall,
                    const std::function<void()>& after_step);

}  // namespace hvdtf
