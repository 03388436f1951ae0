#include "negotiation/table.h"

#include <cerrno>
#include <ctime>
#include <iterator>

namespace hvdtf {
namespace {
constexpr Key kClosingRecord{0, 0};
}

// Locks the table. If the holder has died, or the job has failed meanwhile, it throws.
class NegotiationTable::Lock {
 public:
  explicit Lock(NegotiationTable& table) : mutex_(table.mutex_) {
    int result = EBUSY;
    for (int spin = 0; spin < 200 && result == EBUSY; ++spin) {
      result = pthread_mutex_trylock(&mutex_);
    }
    while (result == EBUSY || result == ETIMEDOUT) {
      table.fault.check();
      timespec deadline{std::time(nullptr) + 2, 0};
      result = pthread_mutex_timedlock(&mutex_, &deadline);
    }
    if (result == 0) return;
    // Left inconsistent on purpose, so that every later attempt fails too.
    if (result == EOWNERDEAD) pthread_mutex_unlock(&mutex_);
    table.fault.raise("a rank died while it was updating the shared memory of its host");
    throw Error(HVDTF_ENDED, table.fault.message());
  }
  ~Lock() { pthread_mutex_unlock(&mutex_); }

 private:
  pthread_mutex_t& mutex_;
};

void NegotiationTable::set_up(int ranks, bool has_other_hosts) {
  ranks_ = ranks;
  has_other_hosts_ = has_other_hosts;
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&mutex_, &attributes);
  pthread_mutexattr_destroy(&attributes);
}

NegotiationTable::Index* NegotiationTable::find(const Key& key) {
  Index* link = &buckets_[key.low % std::size(buckets_)];
  while (*link && !(entries_[*link].key == key)) link = &entries_[*link].next;
  return link;
}

void NegotiationTable::erase(Index* link) {
  Index index = *link;
  *link = entries_[index].next;
  drop_inputs(entries_[index]);
  entries_[index].askers = 0;
  entries_[index].next = free_;
  free_ = index;
}

// The first rank to ask takes a slot. If any rank cannot add its inputs, none travel.
void NegotiationTable::store_inputs(Entry& entry, const Request& request,
                                    const Topology& topology) {
  if (!may_be_eager(request, topology)) return drop_inputs(entry);
  const size_t free_slot = __builtin_ctz(~used_input_slots_);
  if (entry.askers == 0 && free_slot < std::size(inputs_)) {
    used_input_slots_ |= 1u << free_slot;
    entry.input_slot = free_slot + 1;
    entry.input_bytes = packed_bytes(request);
  }
  if (entry.input_bytes != packed_bytes(request)) drop_inputs(entry);
  if (!entry.input_slot) return;
  pack_inputs(request, inputs_[entry.input_slot - 1] + topology.local_rank * entry.input_bytes);
}

void NegotiationTable::drop_inputs(Entry& entry) {
  if (entry.input_slot) used_input_slots_ &= ~(1u << (entry.input_slot - 1));
  entry.input_slot = 0;
}

void NegotiationTable::remove_from_ready(const Entry& entry) {
  Index last = ready_[--ready_count_];
  ready_[entry.ready_at] = last;
  entries_[last].ready_at = entry.ready_at;
}

void NegotiationTable::append(const Match& match) {
  log_[log_end_ % std::size(log_)] = match;
  ++log_end_;
}

void NegotiationTable::end_log(int leaving_rank) {
  if (leaving_rank_) return;
  leaving_rank_ = leaving_rank;
  append({kClosingRecord, 0});
}

bool NegotiationTable::is_complete(const Entry& entry) const {
  return entry.askers > 0 && entry.askers + (entry.key == kJoinKey ? 0 : joined_) == ranks_;
}

void NegotiationTable::complete(Index* link) {
  Entry& entry = entries_[*link];
  const uint64_t mean = entry.sum / entry.askers;
  bool is_agreed =
      entry.sum == mean * entry.askers && entry.sum_of_squares == mean * mean * entry.askers;
  entry.signature = is_agreed ? mean : Match::kDisagreed;
  if (entry.askers < ranks_) entry.signature |= Match::kAbsences;
  if (has_other_hosts_) {
    entry.ready_at = ready_count_++;
    ready_[entry.ready_at] = *link;
    ++changes_;
  } else {
    if (entry.key == kJoinKey) joined_ = 0;
    append({entry.key, entry.signature});
    erase(link);
  }
}

void NegotiationTable::notify_all() {
  for (int rank = 0; rank < ranks_; ++rank) progress_locks_[rank].notify();
}

void NegotiationTable::ask(Request& request, uint64_t signature, const Topology& topology) {
  const Key key = request.key;
  {
    Lock lock(*this);
    Index* link = find(key);
    if (!*link) {
      if (!free_ && used_ == kMaxPending) {
        throw Error(HVDTF_EXHAUSTED, "this host already has ", kMaxPending,
                    " collectives pending, which is the limit. Use the grouped forms.");
      }
      Index index = free_ ? free_ : ++used_;
      if (free_) free_ = entries_[index].next;
      entries_[index] = Entry{key, ++tickets_, 0, 0, 0, 0, 0, 0, 0, 0, false, false};
      *link = index;
    }
    Entry& entry = entries_[*link];
    request.ticket = entry.ticket;
    if (has_other_hosts_) store_inputs(entry, request, topology);
    entry.sum += signature;
    entry.sum_of_squares += signature * signature;
    ++entry.askers;
    if (key == kJoinKey) {
      // A rank that took part in a collective after another had joined gets a later round.
      request.join_order = rounds_ * (kMaxRanksPerHost + 1) + ++joined_;
      for (Index index = 1; index <= used_; ++index) {
        if (is_complete(entries_[index])) complete(find(entries_[index].key));
      }
    } else if (is_complete(entry)) {
      complete(link);
    } else {
      return;
    }
  }
  has_other_hosts_ ? progress_locks_[0].notify() : notify_all();
}

NegotiationTable::Withdrawal NegotiationTable::withdraw(const Key& key, uint64_t signature,
                                                        uint64_t ticket) {
  Lock lock(*this);
  Index* link = find(key);
  Entry& entry = entries_[*link];
  if (!*link || entry.ticket != ticket) return Withdrawal::kCommitted;
  entry.awaits_withdrawal = entry.offered;
  if (entry.offered) return Withdrawal::kTryLater;
  if (is_complete(entry)) remove_from_ready(entry);
  entry.sum -= signature;
  entry.sum_of_squares -= signature * signature;
  if (--entry.askers == 0) erase(link);
  return Withdrawal::kDone;
}

void NegotiationTable::leave(int rank) {
  {
    Lock lock(*this);
    if (!has_other_hosts_) end_log(rank);
    if (!wants_to_leave_) wants_to_leave_ = rank;
    ++changes_;
  }
  notify_all();
}

NegotiationTable::Batch NegotiationTable::next_batch(uint64_t& position) {
  uint64_t end = position;
  if (uint64_t proposal = log_end_; cut_.compare_exchange_strong(end, proposal)) end = proposal;
  Batch batch;
  for (; position < end && !batch.leaving_rank; ++position) {
    const Match& match = log_[position % std::size(log_)];
    if (match.key == kClosingRecord) {
      batch.leaving_rank = leaving_rank_;
    } else {
      batch.matches.push_back(match);
    }
  }
  return batch;
}

NegotiationTable::Batch NegotiationTable::offer() {
  Lock lock(*this);
  ++rounds_;
  Batch batch{{}, wants_to_leave_, joined_ == ranks_};
  std::vector<const Entry*> offered;
  size_t input_bytes = 0;
  bool is_eager = joined_ == 0;
  for (uint32_t i = 0; i < ready_count_; ++i) {
    Entry& entry = entries_[ready_[i]];
    entry.offered = !entry.awaits_withdrawal;
    if (!entry.offered) continue;
    offered.push_back(&entry);
    is_eager &= entry.input_slot > 0;
    input_bytes += entry.input_bytes * ranks_;
  }
  std::sort(offered.begin(), offered.end(), [](auto* a, auto* b) { return a->key < b->key; });
  for (const Entry* entry : offered) {
    batch.matches.push_back({entry->key, entry->signature});
    if (!is_eager || input_bytes > kEagerBytesPerOffer) continue;
    batch.inputs.emplace_back(inputs_[entry->input_slot - 1], entry->input_bytes * ranks_);
  }
  return batch;
}

size_t NegotiationTable::commit(const Batch& agreed) {
  size_t still_ready;
  {
    Lock lock(*this);
    // One step of log_end_, so that every host cuts the same batch.
    uint64_t end = log_end_;
    for (const Match& match : agreed.matches) {
      if (match.key == kJoinKey) joined_ = 0;
      if (Index* link = find(match.key); *link) {
        remove_from_ready(entries_[*link]);
        erase(link);
      }
      log_[end++ % std::size(log_)] = match;
    }
    log_end_ = end;
    if (agreed.leaving_rank) end_log(*agreed.leaving_rank);
    for (uint32_t i = 0; i < ready_count_; ++i) entries_[ready_[i]].offered = false;
    still_ready = ready_count_;
  }
  if (!agreed.matches.empty() || agreed.leaving_rank) notify_all();
  return still_ready;
}

}  // namespace hvdtf
