#include "collectives/collective.h"
#include "collectives/shares.h"

namespace hvdtf::gather_shares {
namespace {

// A tensor's share of each rank of this host, in place.
Broadcasts parts_of(const Tensor& tensor, const Topology& topology, const Shares& shares) {
  const size_t size = kDtypes[tensor.dtype].size;
  Broadcasts parts;
  for (int rank : topology.hosts[topology.host]) {
    const Range share = shares.of(topology.local_rank_of[rank], tensor.count());
    char* place = tensor.output + share.begin * size;
    if (share.size() > 0) parts.push_back({rank, place, place, share.size() * size});
  }
  return parts;
}

// An alltoall is the one call of a transport that can leave the other hosts out.
Alltoall within_host(const Broadcasts& parts, const Topology& topology) {
  Alltoall exchange{std::vector<Alltoall::Block>(topology.size), parts[0].bytes};
  for (const auto& [root, from, to, bytes] : parts) {
    if (root != topology.rank) {
      exchange.blocks[root].to = to;
      exchange.blocks[root].received = bytes;
      continue;
    }
    for (int peer : topology.hosts[topology.host]) {
      if (peer == root) continue;
      exchange.blocks[peer].from = from;
      exchange.blocks[peer].sent = bytes;
    }
  }
  return exchange;
}

}  // namespace

void prepare(Request&, const Topology&) {}

void run(const Context& context, const Requests& requests) {
  const Topology& topology = context.topology;
  const Shares shares(topology);
  std::vector<Broadcasts> tensors;
  for (Request* request : requests) {
    for (const Tensor& tensor : request->tensors) {
      if (tensor.bytes > 0) tensors.push_back(parts_of(tensor, topology, shares));
    }
  }
  if (topology.host_count() == 1) {
    context.transport.allgather(tensors, context.joined);
  } else if (topology.largest_host > 1) {
    std::vector<Alltoall> exchanges;
    for (const Broadcasts& parts : tensors) exchanges.push_back(within_host(parts, topology));
    context.transport.alltoalls(exchanges);
  }
  context.finish_all(requests);
}

}  // namespace hvdtf::gather_shares
