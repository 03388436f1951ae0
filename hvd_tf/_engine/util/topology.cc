#include "util/topology.h"

#include <algorithm>

#include "util/error.h"

namespace hvdtf {

Topology::Topology(const hvdtf_set& set)
    : set_id(set.id),
      rank(set.rank),
      size(set.size),
      largest_host(set.largest_host),
      has_own_core(set.has_own_core),
      host_of(size),
      local_rank_of(size),
      hostnames(set.hostnames, set.hostnames + size),
      job_ranks(set.job_ranks, set.job_ranks + size) {
  for (int r = 0; r < size; ++r) {
    if (set.leaders[r] == r) {
      host_of[r] = host_count();
      hosts.emplace_back();
    }
    host_of[r] = host_of[set.leaders[r]];
    std::vector<int>& members = hosts[host_of[r]];
    local_rank_of[r] = static_cast<int>(members.size());
    members.push_back(r);
  }
  host = host_of[rank];
  local_rank = local_rank_of[rank];
  local_size = static_cast<int>(hosts[host].size());
}

int Topology::position_of(int job_rank) const {
  auto place = std::lower_bound(job_ranks.begin(), job_ranks.end(), job_rank);
  return place != job_ranks.end() && *place == job_rank ? place - job_ranks.begin() : -1;
}

std::string Topology::describe(int some_rank) const {
  return text("rank ", job_ranks[some_rank], " on ", printable(hostnames[some_rank]));
}

}  // namespace hvdtf
