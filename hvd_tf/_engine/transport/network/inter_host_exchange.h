#pragma once

#include <array>
#include <functional>
#include <vector>

#include "carrier/pages.h"
#include "carrier/transfers.h"
#include "transport/network/route.h"

namespace hvdtf {

// One chunk's hops across the network, as seen by the rank that carries it for its host.
//
// Two hosts are siblings at one level at most, so they meet in one hop up and one hop down. A tag
// for each direction therefore keeps their messages apart, if both take the chunks in order.
class InterHostExchange {
 public:
  // Reduces a range at a level, given where the partial result of each sibling's block starts.
  using Reduce = std::function<void(Range, int level, const std::vector<const char*>&)>;

  InterHostExchange(const Channel& channel, const Grid& grid)
      : topology_(channel.topology), grid_(grid), transfers_(channel) {}

  // Starts the first hop. On each host, the chunk is carried by the local rank `lane`, modulo the
  // host's size.
  void start(char* chunk, size_t lane, const std::vector<Route>& routes);
  bool is_hop_done() { return transfers_.done(); }
  // Call it once a hop is done. It finishes that one, and starts the next if there is one.
  void advance(const Reduce& reduce);
  void cancel() { transfers_.cancel(); }

 private:
  // A range that this host sends to a sibling, or receives from one.
  struct Piece {
    Range range;
    bool is_summed;  // with the range in the chunk, which it otherwise replaces
    char* staged = nullptr;
  };
  // By the sibling's digit. Both ends list the same ranges, in the order of the routes.
  using Pieces = std::array<std::vector<Piece>, Grid::kMostSiblings + 1>;

  void start_hop();
  void plan(Hop hop);
  // Calls post(data, bytes) for each message. It stages ranges at `free`, which it advances.
  template <class Post>
  void lay_out(std::vector<Piece>& pieces, char*& free, Post post);
  int carrier(int host) const {
    return topology_.hosts[host][lane_ % topology_.hosts[host].size()];
  }

  const Topology& topology_;
  const Grid& grid_;
  Transfers transfers_;
  char* chunk_ = nullptr;
  size_t lane_ = 0;
  int hop_ = 0;
  std::vector<Route> routes_;
  Moves moves_;
  Pieces outgoing_, incoming_;
  std::vector<Range> sums_;  // what this host reduces after this hop
  Pages staging_;
  std::vector<const char*> partials_;
};

}  // namespace hvdtf
