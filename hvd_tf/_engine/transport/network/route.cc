#include "transport/network/route.h"

namespace hvdtf {
namespace {

constexpr int kEveryHost = Route::kEveryHost;

class Planner {
 public:
  Planner(const Grid& grid, int host, const Route& route, int level, Moves& moves)
      : grid_(grid),
        host_(host),
        route_(route),
        level_(level),
        digit_(grid.digit(host, level)),
        moves_(moves) {}

  void go_up() {
    if (!grid_.agree_below(host_, route_.owner, level_)) return;
    const int parent = grid_.digit(route_.owner, level_);
    if (digit_ != parent) {
      if (has_input(host_)) moves_.sends.push_back(parent);
      return;
    }
    for_siblings([&](int digit, int sibling) {
      if (has_input(sibling)) moves_.receives.push_back(digit);
    });
    moves_.reduces = route_.source == kEveryHost;
  }

  void go_down() {
    if (!grid_.agree_below(host_, route_.owner, level_)) return;
    const int parent = grid_.digit(route_.owner, level_);
    if (digit_ != parent) {
      if (needs_result(host_)) moves_.receives.push_back(parent);
      return;
    }
    for_siblings([&](int digit, int sibling) {
      if (needs_result(sibling)) moves_.sends.push_back(digit);
    });
  }

  // A spare only gives its input to its row.
  void swap() {
    const bool is_spare = grid_.is_spare(host_);
    if (is_spare && level_ > 0) return;
    for_siblings([&](int digit, int) {
      if (digit < grid_.radix(level_)) moves_.sends.push_back(digit);
      if (!is_spare) moves_.receives.push_back(digit);
    });
    moves_.reduces = !is_spare;
  }

  // After the swaps, only the spares lack the result.
  void serve_spare() {
    if (level_ > 0 || grid_.sibling_count(host_, 0) == grid_.radix(0)) return;
    const int spare = grid_.sibling(host_, 0, grid_.radix(0)), proxy = grid_.proxy(spare);
    if (host_ == proxy) moves_.sends.push_back(grid_.radix(0));
    if (host_ == spare) moves_.receives.push_back(grid_.digit(proxy, 0));
  }

 private:
  // These two take the delegate of a block.
  bool has_input(int delegate) const {
    return route_.source == kEveryHost || grid_.block(delegate, level_).contains(route_.source);
  }
  // One that has carried a source's range up still has it.
  bool needs_result(int delegate) const {
    const Grid::Block block = grid_.block(delegate, level_);
    return !block.contains(route_.source) &&
           (route_.destination == kEveryHost || block.contains(route_.destination));
  }

  // Each host starts with another sibling, so that none gets everyone's first message.
  template <class Visit>
  void for_siblings(Visit visit) const {
    const int count = grid_.sibling_count(host_, level_);
    for (int distance = 1; distance < count; ++distance) {
      const int digit = (digit_ + distance) % count;
      visit(digit, grid_.sibling(host_, level_, digit));
    }
  }

  const Grid& grid_;
  const int host_;
  const Route& route_;
  const int level_;
  const int digit_;
  Moves& moves_;
};

}  // namespace

void plan_moves(const Grid& grid, int host, const Route& route, Hop hop, Moves& moves) {
  moves.sends.clear();
  moves.receives.clear();
  moves.reduces = false;
  Planner planner(grid, host, route, hop.level, moves);
  if (route.owner == kEveryHost) return hop.is_up ? planner.swap() : planner.serve_spare();
  hop.is_up ? planner.go_up() : planner.go_down();
}

}  // namespace hvdtf
