#include "base/topology.h"

#include "base/error.h"

namespace hvdtf {

Topology::Topology(const hvdtf_config& config)
    : rank(config.rank),
      size(config.size),
      largest_host(config.largest_host),
      hostnames(config.hostnames, config.hostnames + size) {
  std::vector<int> host_of(size);
  for (int r = 0; r < size; ++r) {
    if (config.leaders[r] == r) {
      host_of[r] = host_count();
      hosts.emplace_back();
    }
    host_of[r] = host_of[config.leaders[r]];
    std::vector<int>& members = hosts[host_of[r]];
    if (r == rank) local_rank = static_cast<int>(members.size());
    members.push_back(r);
  }
  host = host_of[rank];
  local_size = static_cast<int>(hosts[host].size());
}

std::string Topology::describe(int some_rank) const {
  return text("rank ", some_rank, " on ", printable(hostnames[some_rank]));
}

}  // namespace hvdtf
