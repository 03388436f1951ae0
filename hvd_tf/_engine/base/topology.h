#pragma once

#include <string>
#include <vector>

#include "hvdtf.h"

namespace hvdtf {

// Where the ranks are. Hosts are numbered in the order of their leaders.
struct Topology {
  explicit Topology(const hvdtf_config& config);

  bool is_leader() const { return local_rank == 0; }
  int host_count() const { return static_cast<int>(hosts.size()); }
  // "rank 3 on node7"
  std::string describe(int some_rank) const;

  int rank;
  int size;
  int largest_host;
  int host = 0;
  int local_rank = 0;
  int local_size = 0;
  std::vector<std::vector<int>> hosts;
  std::vector<std::string> hostnames;
};

}  // namespace hvdtf
