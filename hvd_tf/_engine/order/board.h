#pragma once

#include <pthread.h>

#include <atomic>
#include <optional>
#include <vector>

#include "base/bell.h"
#include "base/bounds.h"
#include "base/fault.h"
#include "order/key.h"

namespace hvdtf {

// Where a host's ranks meet, in shared memory. It counts who has asked for each key, and keeps
// the log of committed keys, which is the one order in which all ranks move bytes.
//
// With one host, the last rank to ask commits the key. With several, the key becomes ready, and
// the leader commits it once every host has offered it. A rank that has asked for kJoinKey counts
// as having asked for every other key, and must have no request of its own on the board.
class Board {
 public:
  enum class Withdrawal { kDone, kCommitted, kTryLater };
  struct Batch {
    std::vector<Match> matches;
    std::optional<int> leaver;  // the job ends after these matches, because this rank left
    bool accepts_any = false;   // in an offer: all of the host's ranks have joined
  };
  // Wakes one rank's engine, unless a thread of that rank is already looking.
  struct Doorbell {
    void ring() {
      if (!attended) bell.ring();
    }

    Bell bell;
    // Its holder alone runs the engine, and looks for work once more after letting go.
    alignas(64) std::atomic<bool> attended;
  };

  // Called by the leader, on zeroed memory.
  void set_up(int ranks, bool has_other_hosts);

  // The ticket tells this use of the key from later ones. It is set before a peer can commit.
  void ask(const Key& key, uint64_t signature, uint64_t& ticket);
  Withdrawal withdraw(const Key& key, uint64_t signature, uint64_t ticket);
  void leave(int rank);

  bool has_news(uint64_t position) const { return log_end_ != position; }
  // Reads the log up to a point that all ranks share, and advances the position. The ranks must
  // meet at a barrier between two calls.
  Batch next_batch(uint64_t& position);

  // For the leader. Offered keys cannot be withdrawn until they are settled.
  uint64_t changes() const { return changes_; }
  Batch offer();
  // Commits what all hosts have agreed on, and returns how many keys are still ready.
  size_t settle(const Batch& agreed);

  Doorbell& doorbell(int local_rank) { return doorbells_[local_rank]; }
  void ring_everyone();

  Fault fault;

 private:
  class Lock;
  using Index = uint32_t;  // into entries_, where 0 means none
  struct Entry {
    Key key;
    uint64_t ticket;
    // Of the askers' signatures, and of their squares. Sums can be undone, and these two show
    // whether all are equal.
    uint64_t sum;
    uint64_t sum_of_squares;
    uint64_t signature;
    Index next;
    uint32_t ready_at;
    uint16_t askers;
    bool offered;
    bool wanted_back;
  };

  Index* find(const Key& key);
  void erase(Index* link);
  bool is_complete(const Entry& entry) const;
  void complete(Index* link);
  void remove_from_ready(const Entry& entry);
  void append(const Match& match);
  void end_log(int leaver);

  pthread_mutex_t mutex_;
  int ranks_;
  int joined_;
  bool has_other_hosts_;
  Index used_;
  Index free_;
  uint32_t ready_count_;
  uint64_t tickets_;
  std::optional<int> wants_to_leave_;
  std::optional<int> leaver_;

  // Publishes log_ up to here, and leaver_ if the last record is the closing one.
  alignas(64) std::atomic<uint64_t> log_end_;
  // The end of the newest batch. The first rank to start a batch moves it.
  alignas(64) std::atomic<uint64_t> cut_;
  // Counts what the leader should look at. It orders nothing: the mutex does.
  alignas(64) std::atomic<uint64_t> changes_;

  Doorbell doorbells_[kMaxRanksPerHost];
  Index buckets_[kMaxPending];
  Index ready_[kMaxPending];
  Entry entries_[kMaxPending + 1];
  // Never overrun: a record that a rank has not read is one of its pending requests.
  Match log_[kMaxPending + 1];
};

}  // namespace hvdtf
