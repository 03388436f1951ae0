#pragma once

#include <functional>
#include <memory>

#include "base/transfers.h"
#include "order/board.h"

namespace hvdtf {

// Speaks for one host's ranks. In each round, the leaders intersect their ready keys in
// ceil(log2(hosts)) messages each, and commit the result in the same order.
class Leader {
 public:
  Leader(const Channel& channel, Board& board);

  // Sleeps until a round is worth starting, and runs it. Returns early, without a round, if
  // interrupted() turns true and the board's leader_bell rings.
  void negotiate(const std::function<bool()>& interrupted);

 private:
  struct Message {
    int64_t leaver;  // -1 for none
    uint64_t count;
    Match matches[kMaxPending];
  };

  bool notice_changes();
  bool is_busy() const { return Clock::now() - last_activity_ < kPollingSpin; }
  void swap_with(int distance);
  void intersect();

  const Topology& topology_;
  Board& board_;
  Transfers transfers_;
  std::unique_ptr<Message> ours_, theirs_;
  uint64_t changes_seen_ = 0;
  bool has_unoffered_changes_ = false;
  size_t still_ready_ = 0;
  Clock::time_point last_activity_, round_start_, round_end_;
};

}  // namespace hvdtf
