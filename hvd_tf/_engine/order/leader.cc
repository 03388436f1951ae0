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

bool Leader::notice_changes() {
  if (board_.changes() == changes_seen_) return false;
  changes_seen_ = board_.changes();
  last_activity_ = Clock::now();
  return has_unoffered_changes_ = true;
}

void Leader::negotiate(const std::function<bool()>& interrupted) {
  // Keys left over from a round need another when a peer gets them, which we cannot see from here.
  auto due = still_ready_ ? round_start_ + 2 * poll_interval(last_activity_) : round_end_ + kTick;
  while (!has_unoffered_changes_ && Clock::now() < due) {
    board_.leader_bell.wait([&] { return notice_changes() || interrupted(); },
                            is_busy() ? 200us : 0us, due - Clock::now());
    if (interrupted()) return;
  }

  round_start_ = Clock::now();
  notice_changes();
  has_unoffered_changes_ = false;
  Board::Batch offer = board_.offer();
  std::sort(offer.matches.begin(), offer.matches.end(),
            [](const Match& a, const Match& b) { return a.key < b.key; });
  ours_->leaver = offer.leaver.value_or(-1);
  ours_->count = offer.matches.size();
  std::copy(offer.matches.begin(), offer.matches.end(), ours_->matches);

  // Intersection is idempotent, so doubling distances work for any number of hosts.
  for (int distance = 1; distance < topology_.host_count(); distance *= 2) {
    swap_with(distance);
    intersect();
  }

  Board::Batch agreed{{ours_->matches, ours_->matches + ours_->count}, std::nullopt};
  if (ours_->leaver >= 0) agreed.leaver = static_cast<int>(ours_->leaver);
  still_ready_ = board_.settle(agreed);
  round_end_ = Clock::now();
  if (!agreed.matches.empty()) last_activity_ = round_end_;
}

void Leader::swap_with(int distance) {
  int hosts = topology_.host_count();
  transfers_.receive(theirs_.get(), sizeof(Message), (topology_.host + hosts - distance) % hosts,
                     Transfers::kOffer);
  transfers_.send(ours_.get(), offsetof(Message, matches) + ours_->count * sizeof(Match),
                  (topology_.host + distance) % hosts, Transfers::kOffer);
  while (!transfers_.done()) {
    board_.fault.check();
    notice_changes();
    if (is_busy()) {
      sched_yield();
    } else {
      board_.leader_bell.wait([&] { return notice_changes(); }, 0us, poll_interval(last_activity_));
    }
  }
}

void Leader::intersect() {
  ours_->leaver = std::max(ours_->leaver, theirs_->leaver);
  const Match* theirs = theirs_->matches;
  const Match* end = theirs + theirs_->count;
  uint64_t kept = 0;
  for (uint64_t i = 0; i < ours_->count; ++i) {
    Match match = ours_->matches[i];
    while (theirs != end && theirs->key < match.key) ++theirs;
    if (theirs == end || !(theirs->key == match.key)) continue;
    if (theirs->signature != match.signature) match.signature = Match::kDisagreed;
    ours_->matches[kept++] = match;
  }
  ours_->count = kept;
}

}  // namespace hvdtf
