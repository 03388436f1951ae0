#pragma once

#include <memory>

#include "base/transfers.h"
#include "order/board.h"

namespace hvdtf {

// Speaks for one host's ranks. In each round, the leaders intersect their ready keys in
// ceil(log2(hosts)) messages each, and commit the result in the same order.
class Leader {
 public:
  Leader(const Channel& channel, Board& board);

  // Starts a round if one is due, and takes it as far as it goes without waiting.
  void negotiate();
  // How long the next call can wait, unless the board changes.
  Duration pause() const;
  // Whether this host is waiting for the others.
  bool has_keys() const { return has_unoffered_changes_ || ready_keys_ > 0; }
  // Any thread may ask this one.
  bool has_missed_changes() const { return board_.changes() != changes_seen_; }

  // By this process. They order nothing.
  static inline std::atomic<uint64_t> messages_sent{0}, bytes_sent{0};

 private:
  struct Message {
    int32_t leaver;  // -1 for none
    int32_t accepts_any;
    uint64_t count;
    Match matches[kMaxPending];
  };

  Clock::time_point next_round() const;
  void begin_round();
  void post();
  void intersect();
  void end_round();

  const Topology& topology_;
  Board& board_;
  Transfers transfers_;
  std::unique_ptr<Message> ours_, theirs_;
  int distance_ = 0;  // to the hosts that we are swapping with; 0 between rounds
  std::atomic<uint64_t> changes_seen_{0};  // orders nothing
  bool has_unoffered_changes_ = false;
  size_t ready_keys_ = 0;
  Clock::time_point last_activity_, round_start_, round_end_;
};

}  // namespace hvdtf
