// A rank that has joined has no requests, but still takes its part in moving the others' bytes.
#pragma once

#include <deque>

#include "move/pipeline.h"
#include "order/request.h"

namespace hvdtf {

// A collective, which sets pipeline.absent. On a joined rank the requests are null, and it points
// them at the stand-ins that it returns: requests of the right form, with no memory.
std::deque<Request> meet_absent_ranks(Pipeline& pipeline, Requests& requests);

}  // namespace hvdtf
