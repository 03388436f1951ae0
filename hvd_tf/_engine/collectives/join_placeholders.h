// A rank that has joined has no requests, but still takes its part in moving the others' bytes.
#pragma once

#include <deque>

#include "collectives/collective.h"

namespace hvdtf {

// A collective, which finds the ranks that have joined. On such a rank the requests are null, and
// it points them at the placeholders that it returns: requests of the right form, with no memory.
std::deque<Request> make_join_placeholders(Transport& host, int ranks, Requests& requests,
                                           JoinedRanks& joined);

}  // namespace hvdtf
