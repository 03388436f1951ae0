// Small values that the ranks exchange about a collective, over a transport for host memory.
#pragma once

#include "transport/transport.h"
#include "util/serialization.h"

namespace hvdtf {

// Every rank's values, one rank after another. All ranks give equally many.
std::vector<uint64_t> gather_numbers(Transport& host, int ranks, const std::vector<uint64_t>& mine);
Texts gather_texts(Transport& host, int ranks, const std::string& mine);

}  // namespace hvdtf
