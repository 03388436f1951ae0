#pragma once

#include <pthread.h>

#include <atomic>
#include <optional>
#include <vector>

#include "negotiation/eager.h"
#include "request/key.h"
#include "util/fault.h"
#include "util/futex_event.h"
#include "util/limits.h"

namespace hvdtf {

// In a host's shared memory. It counts the ranks that have asked for each key, and keeps the log
// of committed keys, which is the one order in which all ranks move bytes.
//
// With one host, the last rank to ask commits the key. With several, the key becomes ready, and
// the leader commits it once every host has offered it. A rank that has asked for kJoinKey counts
// as having asked for every other key, and must have no request of its own in the table.
class NegotiationTable {
 public:
  enum class Withdrawal { kDone, kCommitted, kTryLater };
  struct Batch {
    std::vector<Match> matches;
    std::optional<int> leaving_rank;  // the job ends after these matches, because this rank left
    bool accepts_any = false;         // in an offer: all of the host's ranks have joined
    // In an offer: the inputs of each match, if all are eager.
    std::vector<std::string> inputs = {};
  };
  // Held by the thread of a rank that reads the log and runs its batches. While it is free,
  // notify() wakes that rank's engine thread.
  struct ProgressLock {
    void notify() {
      if (!is_held) event.notify();
    }

    FutexEvent event;
    // Orders the engine's state between holders. A holder checks for work after it unlocks.
    alignas(64) std::atomic<bool> is_held;
  };

  // Called by the leader, on zeroed memory.
  void set_up(int ranks, bool has_other_hosts);

  // Sets the request's ticket, which tells this use of its key from later ones, and a join's
  // order.
  void ask(Request& request, uint64_t signature, const Topology& topology);
  Withdrawal withdraw(const Key& key, uint64_t signature, uint64_t ticket);
  void leave(int rank);

  bool has_unread(uint64_t position) const { return log_end_ != position; }
  // Reads the log up to a point that all ranks share, and advances the position. The ranks must
  // meet at a barrier between two calls.
  Batch next_batch(uint64_t& position);

  // For the leader. An offer is sorted by key. Offered keys cannot be withdrawn until the round
  // ends.
  uint64_t changes() const { return changes_; }
  Batch offer();
  // Commits what all hosts have agreed on, and returns how many keys are still ready.
  size_t commit(const Batch& agreed);

  ProgressLock& progress_lock(int local_rank) { return progress_locks_[local_rank]; }
  void notify_all();

  Fault fault;

 private:
  class Lock;
  using Index = uint32_t;  // into entries_, where 0 means none
  struct Entry {
    Key key;
    uint64_t ticket;
    // The sum of the askers' signatures, and of their squares. Together they show whether all
    // signatures are equal, and a withdrawal can undo them.
    uint64_t sum;
    uint64_t sum_of_squares;
    uint64_t signature;
    Index next;
    uint32_t ready_at;
    uint16_t askers;
    uint16_t input_bytes;  // of each rank, if the inputs are eager
    uint8_t input_slot;    // into inputs_, counting from 1, or 0 for none
    bool offered;
    bool awaits_withdrawal;
  };

  Index* find(const Key& key);
  void erase(Index* link);
  void store_inputs(Entry& entry, const Request& request, const Topology& topology);
  void drop_inputs(Entry& entry);
  bool is_complete(const Entry& entry) const;
  void complete(Index* link);
  void remove_from_ready(const Entry& entry);
  void append(const Match& match);
  void end_log(int leaving_rank);

  pthread_mutex_t mutex_;
  int ranks_;
  int joined_;
  bool has_other_hosts_;
  Index used_;
  Index free_;
  uint32_t ready_count_;
  uint32_t used_input_slots_;  // a bit for each
  uint64_t tickets_;
  uint64_t rounds_;  // that this host has begun. All hosts take part in each
  std::optional<int> wants_to_leave_;
  std::optional<int> leaving_rank_;

  // Publishes log_ up to here, and leaver_ if the last record is the closing one.
  alignas(64) std::atomic<uint64_t> log_end_;
  // The end of the newest batch. The first rank to start a batch moves it.
  alignas(64) std::atomic<uint64_t> cut_;
  // Counts changes that call for a round. It orders nothing: the mutex does.
  alignas(64) std::atomic<uint64_t> changes_;

  ProgressLock progress_locks_[kMaxRanksPerHost];
  char inputs_[16][kEagerBytes];
  Index buckets_[kMaxPending];
  Index ready_[kMaxPending];
  Entry entries_[kMaxPending + 1];
  // Never overrun: a record that a rank has not read is one of its pending requests.
  Match log_[kMaxPending + 1];
};

}  // namespace hvdtf
