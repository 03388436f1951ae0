#pragma once

#include <memory>

#include "carrier/transfers.h"
#include "negotiation/offer.h"

namespace hvdtf {

// Negotiates between hosts, for one host's ranks. In each round, the leaders intersect their ready
// keys in ceil(log(hosts) / log(kRadix)) hops, and all commit the result in the same order.
class Leader {
 public:
  Leader(const Channel& channel, NegotiationTable& table);

  // Starts a round if one is due, and takes it as far as it goes without waiting.
  void negotiate();
  // While a batch's last bytes are in flight: starts the next round if this host has keys ready,
  // so that the link does not idle while the hosts agree.
  void offer_ahead();
  // How long the next call can wait, unless the table changes.
  Duration pause() const;
  // Whether this host is waiting for the others.
  bool has_keys() const { return has_unoffered_changes_ || ready_keys_ > 0; }
  // Any thread may call this one.
  bool has_missed_changes() const { return table_.changes() != changes_seen_; }
  // Of the last batch that was committed as eager.
  const EagerInputs& eager_inputs() const { return eager_inputs_; }

  void cancel() { transfers_.cancel(); }

  // By this process. They order nothing.
  static inline std::atomic<uint64_t> messages_sent{0}, bytes_sent{0};

 private:
  Clock::time_point next_round() const;
  void note_changes();
  void begin_round();
  void post();
  void end_round();
  // The host that this hop's offer of the given index comes from.
  int source(size_t index) const;

  const Topology& topology_;
  NegotiationTable& table_;
  Transfers transfers_;
  std::unique_ptr<Offer> ours_;
  std::vector<std::unique_ptr<Offer>> theirs_;
  size_t peers_ = 0;  // in this hop
  int distance_ = 0;  // between the hosts that exchange offers in this hop; 0 between rounds
  NegotiationTable::Batch agreed_;
  EagerInputs eager_inputs_;
  std::atomic<uint64_t> changes_seen_{0};  // orders nothing
  bool has_unoffered_changes_ = false;
  size_t ready_keys_ = 0;
  Clock::time_point last_activity_, round_start_, round_end_;
};

}  // namespace hvdtf
