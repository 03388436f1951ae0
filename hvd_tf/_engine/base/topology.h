#pragma once

#include <string>
#include <vector>

#include "hvdtf.h"

namespace hvdtf {

// Where the ranks of a process set are. Hosts are numbered in the order of their leaders.
struct Topology {
  explicit Topology(const hvdtf_set& set);

  bool is_leader() const { return local_rank == 0; }
  int host_count() const { return static_cast<int>(hosts.size()); }
  // The set's number for a rank of the job, or -1.
  int position_of(int job_rank) const;
  // "rank 3 on node7", with the job's number
  std::string describe(int some_rank) const;

  int set_id;
  int rank;
  int size;
  int largest_host;
  bool has_own_core;
  int host = 0;
  int local_rank = 0;
  int local_size = 0;
  std::vector<std::vector<int>> hosts;
  std::vector<std::string> hostnames;
  std::vector<int> job_ranks;
};

}  // namespace hvdtf
