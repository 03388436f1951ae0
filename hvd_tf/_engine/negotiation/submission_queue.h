#pragma once

#include <deque>
#include <mutex>
#include <optional>

#include "negotiation/table.h"
#include "request/pending.h"

namespace hvdtf {

// This rank's side of the negotiation: it names requests, enters them in the table, and withdraws
// them.
//
// A join is asked only once the rank's earlier requests have left the table, and later ones wait
// until it is over. So a rank is never counted both as an asker and as joined.
class SubmissionQueue {
 public:
  SubmissionQueue(const Topology& topology, NegotiationTable& table, PendingRequests& pending)
      : topology_(topology), table_(table), pending_(pending) {}

  // On failure the request stays with the caller.
  void admit(std::unique_ptr<Request>& request);
  // This rank's request for each key, or nulls if it has joined.
  Requests claim(const std::vector<Match>& matches);
  // Returns whether some must be tried again.
  bool withdraw_cancelled();
  // Between these two, new requests wait here.
  void hold();
  void release();
  // From now on, admit throws this.
  void close(const Error& error);

 private:
  std::string next_unnamed() const;
  bool may_ask(const Request& request) const;
  void ask(Request& request, uint64_t hash);
  void ask_for_queued();

  const Topology& topology_;
  NegotiationTable& table_;
  PendingRequests& pending_;
  // Guards what follows, and keeps asking and withdrawing apart.
  std::mutex mutex_;
  std::deque<Request*> queued_;
  size_t in_table_ = 0;
  bool is_holding_ = false;
  bool has_joined_ = false;
  // Ranks make different numbers of calls before a join, so the count starts again after it.
  uint64_t joins_ = 0;
  uint64_t unnamed_calls_ = 0;
  std::optional<Error> closed_;
};

}  // namespace hvdtf
