#pragma once

#include "transport/chunker.h"
#include "transport/network/inter_host_exchange.h"

namespace hvdtf {

// Chooses the routes of each chunk, so that all links carry an equal share. Every rank of the set
// asks for the same chunks in the same order, and so gets the same routes.
class Router {
 public:
  explicit Router(const Topology& topology) : topology_(topology) {}

  // Within this many bytes of a large allreduce, every host owns a slice.
  size_t rotation_bytes() const;

  // `total_bytes` is the size of the whole operation.
  void route_allreduce(const Chunk& chunk, size_t total_bytes, std::vector<Route>& routes);
  void route_reducescatter(const Chunk& chunk, std::vector<Route>& routes) const;
  // Whether other hosts should pass a root's bytes on, because its own link would be the limit.
  bool should_forward(const Broadcasts& broadcasts) const;
  void route_broadcast(const Chunk& chunk, size_t total_bytes, bool forwards,
                       std::vector<Route>& routes);

 private:
  bool is_small(size_t bytes) const;
  int slice_count(size_t bytes, size_t total_bytes, int owners) const;
  // Calls visit(host, range) for the sections of each host's ranks, taken together.
  template <class Visit>
  void for_each_host(const Chunk& chunk, Visit visit) const;

  const Topology& topology_;
  uint64_t next_owner_ = 0;  // owners take turns, since one chunk may have fewer slices than hosts
};

}  // namespace hvdtf
