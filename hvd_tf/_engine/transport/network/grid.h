#pragma once

#include <vector>

namespace hvdtf {

// Arranges the hosts in levels, so that each has few peers however many there are.
//
// A host's place is a number with a digit for each level. Two hosts are siblings at a level if
// their places differ in that digit alone, and only siblings exchange messages. The siblings at
// level 0 are consecutive hosts, and form a row. Up to kMostSiblings hosts are a single row.
//
//   level 0: along a row   ->      0  1  2  3  4  5  6  7  8 | 9 (a spare)
//   level 1: along a column       10 11 12 13 14 15 16 17 18
//
// Where the rows cannot be equal, the first ones end in a spare host. A spare has siblings only at
// level 0, and its row does the work of the higher levels for it.
class Grid {
 public:
  // More siblings would need smaller messages, or more bytes in flight. Fewer would add hops.
  static constexpr int kMostSiblings = 16;

  explicit Grid(int hosts);

  int levels() const { return levels_; }
  // The siblings at a level, oneself included and spares left out.
  int radix(int level) const { return level == 0 ? columns_ : upper_radix_; }
  int places() const { return columns_ * rows_; }
  // Of a host that is no spare, and has none in its row.
  int peers() const { return peers_of(columns_, upper_radix_); }

  int host_at(int place) const { return first_of(place / columns_) + place % columns_; }
  int row_of(int host) const;
  // At level 0 it is the host's column, and a spare's is radix(0).
  int digit(int host, int level) const;
  // The host's sibling that has this digit.
  int sibling(int host, int level, int digit) const;
  // The same count as radix(), with the row's spare.
  int sibling_count(int host, int level) const {
    return radix(level) + (level == 0 && row_of(host) < spares_);
  }
  bool is_spare(int host) const { return digit(host, 0) == columns_; }
  // The host itself, or the one in its row that acts for a spare.
  int proxy(int host) const {
    return is_spare(host) ? sibling(host, 0, row_of(host) % columns_) : host;
  }

  // The hosts that share this one's digits from the level up are consecutive, and form a block. At
  // level 0 a block is one host, at level 1 a row, and at levels() it is all hosts.
  struct Block {
    int begin;
    int end;
    bool contains(int host) const { return begin <= host && host < end; }
  };
  Block block(int host, int level) const;
  // Whether the hosts have the same digits below the level.
  bool agree_below(int host, int other, int level) const;

 private:
  int peers_of(int columns, int upper_radix) const {
    return columns - 1 + (levels_ - 1) * (upper_radix - 1);
  }
  int first_of(int row) const { return row * columns_ + (row < spares_ ? row : spares_); }

  int levels_ = 1;
  int columns_;
  int upper_radix_ = 1;
  int rows_ = 1;
  int spares_ = 0;
  std::vector<int> rows_in_block_;  // by level, from 1
};

}  // namespace hvdtf
