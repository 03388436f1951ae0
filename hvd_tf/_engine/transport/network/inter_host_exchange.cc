#include "transport/network/inter_host_exchange.h"

#include <cstring>
#include <utility>

#include "util/error.h"

namespace hvdtf {
namespace {
// Smaller ranges for one sibling share a message, since copying them costs less than sending each.
// So a small allgather takes a message for each peer, rather than for each host.
constexpr size_t kPackedBelow = 8 << 10;
}  // namespace

void InterHostExchange::start(char* chunk, size_t lane, const std::vector<Route>& routes) {
  chunk_ = chunk;
  lane_ = lane;
  routes_ = routes;
  hop_ = 0;
  start_hop();
}

void InterHostExchange::plan(Hop hop) {
  sums_.clear();
  for (Pieces* pieces : {&outgoing_, &incoming_}) {
    for (std::vector<Piece>& each : *pieces) each.clear();
  }
  size_t most_staged = 0;
  for (const Route& route : routes_) {
    if (route.range.size() == 0) continue;
    plan_moves(grid_, topology_.host, route, hop, moves_);
    ensure(moves_.reduces || moves_.receives.size() <= 1, "a range that moves has one sender");
    if (moves_.reduces) sums_.push_back(route.range);
    for (int digit : moves_.sends) outgoing_[digit].push_back({route.range, false});
    for (int digit : moves_.receives) incoming_[digit].push_back({route.range, moves_.reduces});
    const bool may_pack = route.range.size() < kPackedBelow;
    most_staged +=
        aligned(route.range.size()) *
        ((may_pack || moves_.reduces) * moves_.receives.size() + may_pack * moves_.sends.size());
  }
  if (staging_.size() < most_staged) staging_ = Pages(most_staged);
}

template <class Post>
void InterHostExchange::lay_out(std::vector<Piece>& pieces, char*& free, Post post) {
  auto is_small = [](const Piece& piece) { return piece.range.size() < kPackedBelow; };
  auto stage = [&](Piece& piece) {
    return piece.staged = std::exchange(free, free + aligned(piece.range.size()));
  };
  const bool packs = std::count_if(pieces.begin(), pieces.end(), is_small) > 1;
  for (Piece& piece : pieces) {
    if (packs && is_small(piece)) continue;
    post(piece.is_summed ? stage(piece) : chunk_ + piece.range.begin, piece.range.size());
  }
  if (!packs) return;
  char* const parcel = free;
  for (Piece& piece : pieces) {
    if (is_small(piece)) stage(piece);
  }
  post(parcel, free - parcel);
}

void InterHostExchange::start_hop() {
  const Hop hop(grid_, hop_);
  plan(hop);
  const Transfers::Tag tag = hop.is_up ? Transfers::kToOwner : Transfers::kFromOwner;
  const int here = topology_.host, count = grid_.sibling_count(here, hop.level);
  auto for_siblings = [&](Pieces& pieces, auto visit) {
    for (int distance = 1; distance < count; ++distance) {
      const int digit = (grid_.digit(here, hop.level) + distance) % count;
      if (pieces[digit].empty()) continue;
      visit(pieces[digit], carrier(grid_.sibling(here, hop.level, digit)));
    }
  };
  char* free = staging_.data();
  for_siblings(incoming_, [&](std::vector<Piece>& pieces, int rank) {
    lay_out(pieces, free,
            [&](char* to, size_t bytes) { transfers_.receive(to, bytes, rank, tag); });
  });
  for_siblings(outgoing_, [&](std::vector<Piece>& pieces, int rank) {
    lay_out(pieces, free, [&](const char* from, size_t bytes) {
      for (const Piece& piece : pieces) {  // only the parcel, which comes last, has staged pieces
        if (piece.staged) std::memcpy(piece.staged, chunk_ + piece.range.begin, piece.range.size());
      }
      transfers_.send(from, bytes, rank, tag);
    });
  });
  ensure(free <= staging_.data() + staging_.size(), "the staged ranges fit");
}

void InterHostExchange::advance(const Reduce& reduce) {
  const int level = Hop(grid_, hop_).level, count = grid_.sibling_count(topology_.host, level);
  for (size_t sum = 0; sum < sums_.size(); ++sum) {
    partials_.assign(count, chunk_ + sums_[sum].begin);
    for (int digit = 0; digit < count; ++digit) {
      if (incoming_[digit].empty()) continue;  // this host's own
      ensure(incoming_[digit].size() == sums_.size(), "every sibling sends each summed range");
      partials_[digit] = incoming_[digit][sum].staged;
    }
    reduce(sums_[sum], level, partials_);
  }
  for (int digit = 0; digit < count && sums_.empty(); ++digit) {
    for (const Piece& piece : incoming_[digit]) {
      if (piece.staged) std::memcpy(chunk_ + piece.range.begin, piece.staged, piece.range.size());
    }
  }
  if (++hop_ < 2 * grid_.levels()) start_hop();
}

}  // namespace hvdtf
