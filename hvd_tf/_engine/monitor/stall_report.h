// The words of stall reports. However much is stalled, a report fits on one screen.
#pragma once

#include <string>
#include <vector>

#include "monitor/process_set_table.h"
#include "monitor/status.h"
#include "util/topology.h"

namespace hvdtf {

// "rank 3", or "ranks 0-2, 5"
std::string rank_list(const std::vector<int>& ranks);

// "rank 3 on node7 is not responding ..."
std::string report_silence(const Topology& topology, const std::vector<int>& silent);

// Lines that say who waits for what, and who never asked. Silent ranks have an empty status.
std::string report_waits(const std::vector<Status>& statuses, const std::vector<int>& silent,
                         const ProcessSetTable& process_sets);

}  // namespace hvdtf
