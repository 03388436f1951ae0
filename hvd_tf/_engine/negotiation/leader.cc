#include "negotiation/leader.h"

#include <algorithm>

namespace hvdtf {
namespace {
// An idle host still joins a round this often, so that others can withdraw keys or leave.
constexpr Duration kTick = 100ms;
}  // namespace

Leader::Leader(const Channel& channel, NegotiationTable& table)
    : topology_(channel.topology),
      table_(table),
      transfers_(channel),
      ours_(new Offer),
      eager_inputs_(channel.topology.host_count()),
      round_end_(Clock::now()) {
  for (int i = 1; i < std::min(kRadix, topology_.host_count()); ++i)
    theirs_.emplace_back(new Offer);
}

// A host cannot see when its peers get a key ready, so it offers left-over keys again and again.
Clock::time_point Leader::next_round() const {
  if (has_unoffered_changes_) return round_end_;
  return ready_keys_ ? round_start_ + 2 * poll_interval(last_activity_) : round_end_ + kTick;
}

Duration Leader::pause() const {
  if (distance_ == 0) return next_round() - Clock::now();
  // An idle host answers only once a tick, so polling for it much more often would waste CPU.
  const Duration waited = Clock::now() - last_activity_;
  if (!has_keys() || waited > 16 * kTick) return kTick / 2;
  return waited < kPollingSpin ? 0us : poll_interval(last_activity_);
}

void Leader::note_changes() {
  if (!has_missed_changes()) return;
  changes_seen_ = table_.changes();
  last_activity_ = Clock::now();
  has_unoffered_changes_ = true;
}

void Leader::offer_ahead() {
  note_changes();
  if (distance_ == 0 && has_keys() && !agreed_.leaving_rank) begin_round();
}

void Leader::negotiate() {
  note_changes();
  if (distance_ == 0) {
    if (Clock::now() < next_round()) return;
    begin_round();
  }
  // Intersection is idempotent, so growing distances work for any number of hosts.
  while (transfers_.done()) {
    for (size_t i = 0; i < peers_; ++i) theirs_[i]->intersect_into(agreed_);
    if (distance_ * kRadix >= topology_.host_count()) return end_round();
    distance_ *= kRadix;
    post();
  }
}

void Leader::begin_round() {
  round_start_ = Clock::now();
  has_unoffered_changes_ = false;
  agreed_ = table_.offer();
  ready_keys_ = agreed_.matches.size() + agreed_.leaving_rank.has_value();
  distance_ = 1;
  post();
}

int Leader::source(size_t index) const {
  return (topology_.host + topology_.host_count() - (index + 1) * distance_) %
         topology_.host_count();
}

void Leader::post() {
  const int hosts = topology_.host_count();
  const size_t bytes = ours_->assign(agreed_);
  peers_ = std::min(kRadix - 1, (hosts - 1) / distance_);
  for (size_t i = 0; i < peers_; ++i) {
    const int to = (topology_.host + (i + 1) * distance_) % hosts;
    transfers_.receive_message(theirs_[i].get(), sizeof(Offer), topology_.hosts[source(i)][0],
                               Transfers::kOffer);
    transfers_.send_message(ours_.get(), bytes, topology_.hosts[to][0], Transfers::kOffer);
  }
  messages_sent += peers_;
  bytes_sent += peers_ * bytes;
}

void Leader::end_round() {
  std::vector<Match>& matches = agreed_.matches;
  if (ours_->is_eager() &&
      std::all_of(theirs_.begin(), theirs_.end(), [](auto& offer) { return offer->is_eager(); }) &&
      std::all_of(matches.begin(), matches.end(), [](auto& match) { return match.is_agreed(); })) {
    ours_->copy_inputs(matches, eager_inputs_[topology_.host]);
    for (size_t i = 0; i < peers_; ++i) theirs_[i]->copy_inputs(matches, eager_inputs_[source(i)]);
    for (Match& match : matches) match.signature |= Match::kEager;
  }
  ready_keys_ = table_.commit(agreed_);
  distance_ = 0;
  round_end_ = Clock::now();
  if (!matches.empty()) last_activity_ = round_end_;
}

}  // namespace hvdtf
