// The way that one range of a chunk takes between hosts: up a tree to its owner, and down again.
//
// The tree follows the Grid. In each block, the host whose lower digits are the owner's is the
// block's delegate. So each host is its own delegate at level 0, and the owner is that of all.
//
//   up,   level 0 first:  the delegates of sibling blocks send to the one among them that is the
//                         delegate of the next larger block. It sums their ranges, in host order
//   down, level 0 last:   that one sends the result back to them
//
// The blocks do not depend on the owner, so neither does the order of summing. When owners take
// turns, a host is its row's delegate for 1/radix of the bytes, and so on. It then sends 2(H-1)/H
// of them, as in a ring, in 2 * levels hops.
//
// With every host as the owner, all siblings swap their ranges, and each sums the same values. That
// takes half the hops, and more bytes.
#pragma once

#include <vector>

#include "transport/network/grid.h"
#include "util/range.h"

namespace hvdtf {

struct Route {
  static constexpr int kEveryHost = -1;

  Range range;
  int source;       // every host, for a range that is reduced
  int owner;        // never a spare
  int destination;  // every host, or else the owner or a spare in its row
};

// Hops 0 to levels - 1 go up, and as many more go down.
struct Hop {
  Hop(const Grid& grid, int number)
      : is_up(number < grid.levels()), level(is_up ? number : 2 * grid.levels() - 1 - number) {}

  bool is_up;
  int level;
};

// One host's part in one hop of a route. The lists hold its siblings' digits at the hop's level.
struct Moves {
  std::vector<int> sends, receives;
  bool reduces = false;  // what it receives with its own range, which it otherwise overwrites
};

void plan_moves(const Grid& grid, int host, const Route& route, Hop hop, Moves& moves);

}  // namespace hvdtf
