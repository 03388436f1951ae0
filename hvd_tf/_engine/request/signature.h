// What the ranks must agree on: as a hash for the usual path, and in words for when they don't.
#pragma once

#include <string>

#include "request/request.h"
#include "util/serialization.h"

namespace hvdtf {

uint64_t signature(const Request& request);
std::string describe(const Request& request);
// Names the first difference among the descriptions, which are in rank order. Those of joined
// ranks are empty.
std::string explain_mismatch(const Texts& descriptions, const std::vector<int>& job_ranks);

}  // namespace hvdtf
