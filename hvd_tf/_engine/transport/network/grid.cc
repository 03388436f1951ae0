#include "transport/network/grid.h"

#include <optional>
#include <utility>

#include "util/error.h"

namespace hvdtf {
namespace {

// A row's hosts each send 1/columns of a tensor more for its spare, and a broadcast leaves one
// column idle. So rows are long.
constexpr int kFewestColumns = Grid::kMostSiblings / 2;

int power(int base, int exponent) { return exponent == 0 ? 1 : base * power(base, exponent - 1); }

}  // namespace

// It takes the fewest levels. Among their shapes, it prefers one without spares, then few peers.
Grid::Grid(int hosts) : columns_(hosts) {
  std::optional<std::pair<bool, int>> least_cost;
  while (hosts > kMostSiblings && !least_cost) {
    ++levels_;
    for (int radix = 2; radix <= kMostSiblings; ++radix) {
      const int rows = power(radix, levels_ - 1), columns = hosts / rows;
      if (columns < kFewestColumns || columns > kMostSiblings) continue;
      const std::pair cost(hosts % rows != 0, peers_of(columns, radix));
      if (least_cost && *least_cost <= cost) continue;
      least_cost = cost;
      columns_ = columns;
      upper_radix_ = radix;
      rows_ = rows;
    }
  }
  spares_ = hosts - places();
  ensure(0 <= spares_ && spares_ < rows_, "a row has at most one spare");
  for (int level = 1; level <= levels_; ++level)
    rows_in_block_.push_back(power(upper_radix_, level - 1));
}

int Grid::row_of(int host) const {
  return host < first_of(spares_) ? host / (columns_ + 1) : (host - spares_) / columns_;
}

int Grid::digit(int host, int level) const {
  const int row = row_of(host);
  return level == 0 ? host - first_of(row) : row / rows_in_block_[level - 1] % upper_radix_;
}

int Grid::sibling(int host, int level, int wanted) const {
  const int row = row_of(host);
  if (level == 0) return first_of(row) + wanted;
  return first_of(row + (wanted - digit(host, level)) * rows_in_block_[level - 1]) + digit(host, 0);
}

Grid::Block Grid::block(int host, int level) const {
  if (level == 0) return {host, host + 1};
  const int rows = rows_in_block_[level - 1], first_row = row_of(host) / rows * rows;
  return {first_of(first_row), first_of(first_row + rows)};
}

bool Grid::agree_below(int host, int other, int level) const {
  if (level == 0) return true;
  return digit(host, 0) == digit(other, 0) &&
         (row_of(host) - row_of(other)) % rows_in_block_[level - 1] == 0;
}

}  // namespace hvdtf
