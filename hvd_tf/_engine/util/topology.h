#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "hvdtf.h"
#include "util/limits.h"

namespace hvdtf {

// Where the ranks of a process set are. Hosts are numbered in the order of their leaders.
struct Topology {
  explicit Topology(const hvdtf_set& set);

  bool is_leader() const { return local_rank == 0; }
  int host_count() const { return static_cast<int>(hosts.size()); }
  // A number by which ranks sort host by host.
  int host_order(int some_rank) const {
    return host_of[some_rank] * kMaxRanksPerHost + local_rank_of[some_rank];
  }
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
  std::vector<int> host_of, local_rank_of;
  std::vector<std::string> hostnames;
  std::vector<int> job_ranks;
};

// The ranks that have called join(), and so bring nothing to the current batch.
struct JoinedRanks {
  bool contains(int rank) const { return std::binary_search(ranks.begin(), ranks.end(), rank); }

  std::vector<int> ranks;  // ascending
};

}  // namespace hvdtf
