#include "order/leader.h"

#include <algorithm>
#include <cstddef>

namespace hvdtf {
namespace {
// An idle host still joins a round this often, so that others can withdraw keys or leave.
constexpr Duration kTick = 100ms;
}  // namespace

Leader::Leader(const Channel& channel, Board& board)
    : topology_(channel.topology),
      board_(board),
      transfers_(channel),
      ours_(new Message),
      theirs_(new Message),
      round_end_(Clock::now()) {}

// Keys left over from a round need another when a peer gets them, which we cannot see from here.
Clock::time_point Leader::next_round() const {
  if (has_unoffered_changes_) return round_end_;
  return ready_keys_ ? round_start_ + 2 * poll_interval(last_activity_) : round_end_ + kTick;
}

Duration Leader::pause() const {
  if (distance_ == 0) return next_round() - Clock::now();
  if (!has_keys()) return kTick / 5;
  return Clock::now() - last_activity_ < kPollingSpin ? 0us : poll_interval(last_activity_);
}

void Leader::negotiate() {
  if (has_missed_changes()) {
    changes_seen_ = board_.changes();
    last_activity_ = Clock::now();
    has_unoffered_changes_ = true;
  }
  if (distance_ == 0) {
    if (Clock::now() < next_round()) return;
    begin_round();
  }
  // Intersection is idempotent, so doubling distances work for any number of hosts.
  while (transfers_.done()) {
    intersect();
    distance_ *= 2;
    if (distance_ >= topology_.host_count()) return end_round();
    post();
  }
}

void Leader::begin_round() {
  round_start_ = Clock::now();
  has_unoffered_changes_ = false;
  Board::Batch offer = board_.offer();
  std::sort(offer.matches.begin(), offer.matches.end(),
            [](const Match& a, const Match& b) { return a.key < b.key; });
  ours_->leaver = offer.leaver.value_or(-1);
  ours_->accepts_any = offer.accepts_any;
  ours_->count = offer.matches.size();
  std::copy(offer.matches.begin(), offer.matches.end(), ours_->matches);
  ready_keys_ = offer.matches.size() + offer.leaver.has_value();
  distance_ = 1;
  post();
}

void Leader::post() {
  const int hosts = topology_.host_count();
  const size_t bytes = offsetof(Message, matches) + ours_->count * sizeof(Match);
  const int from = transfers_.leader((topology_.host + hosts - distance_) % hosts);
  const int to = transfers_.leader((topology_.host + distance_) % hosts);
  transfers_.receive_from_rank(theirs_.get(), sizeof(Message), from, Transfers::kOffer);
  transfers_.send_to_rank(ours_.get(), bytes, to, Transfers::kOffer);
  ++messages_sent;
  bytes_sent += bytes;
}

void Leader::intersect() {
  ours_->leaver = theirs_->leaver = std::max(ours_->leaver, theirs_->leaver);
  if (ours_->accepts_any != theirs_->accepts_any) {
    if (ours_->accepts_any) std::swap(ours_, theirs_);
    for (uint64_t i = 0; i < ours_->count; ++i) ours_->matches[i].signature |= Match::kAbsences;
    return;
  }
  const Match* theirs = theirs_->matches;
  const Match* end = theirs + theirs_->count;
  uint64_t kept = 0;
  for (uint64_t i = 0; i < ours_->count; ++i) {
    Match match = ours_->matches[i];
    while (theirs != end && theirs->key < match.key) ++theirs;
    if (theirs == end || !(theirs->key == match.key)) continue;
    match.merge(*theirs);
    ours_->matches[kept++] = match;
  }
  ours_->count = kept;
}

void Leader::end_round() {
  Board::Batch agreed{{ours_->matches, ours_->matches + ours_->count}, std::nullopt};
  if (ours_->leaver >= 0) agreed.leaver = ours_->leaver;
  ready_keys_ = board_.settle(agreed);
  distance_ = 0;
  round_end_ = Clock::now();
  if (!agreed.matches.empty()) last_activity_ = round_end_;
}

}  // namespace hvdtf
