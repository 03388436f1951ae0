#pragma once

#include "transport/chunker.h"
#include "transport/network/route.h"

namespace hvdtf {

// Chooses the routes of each chunk, so that all links carry an equal share. Every rank of the set
// asks for the same chunks in the same order, and so gets the same routes.
class Router {
 public:
  Router(const Topology& topology, const Grid& grid) : topology_(topology), grid_(grid) {}

  // Within this many bytes of a large allreduce, every host of a row is its delegate once.
  size_t rotation_bytes() const;
  // Of one rank in a chunk, as its root or its owner, if it has so many bytes.
  size_t smallest_section() const;

  // `total_bytes` is the size of the whole operation.
  void route_allreduce(const Chunk& chunk, size_t total_bytes, std::vector<Route>& routes);
  void route_reducescatter(const Chunk& chunk, std::vector<Route>& routes) const;
  // Whether other hosts should own a root's bytes, because its column's links would be the limit.
  bool should_forward(const Broadcasts& broadcasts) const;
  void route_broadcast(const Chunk& chunk, size_t total_bytes, bool forwards,
                       std::vector<Route>& routes);

 private:
  bool is_small(size_t bytes) const;
  int slice_count(size_t bytes, size_t total_bytes, int columns) const;
  // Calls visit(host, range) for the sections of each host's ranks, taken together.
  template <class Visit>
  void for_each_host(const Chunk& chunk, Visit visit) const;

  const Topology& topology_;
  const Grid& grid_;
  // Owners take turns, in the order of their places. So the columns, which carry most, turn
  // fastest.
  uint64_t next_owner_ = 0;
};

}  // namespace hvdtf
