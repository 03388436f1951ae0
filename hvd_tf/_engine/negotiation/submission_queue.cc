#include "negotiation/submission_queue.h"

#include "request/signature.h"

namespace hvdtf {
namespace {
constexpr char kCancelled[] = "cancelled before every rank had asked for it";
}

std::string SubmissionQueue::next_unnamed() const {
  std::string name = "<unnamed call " + std::to_string(unnamed_calls_ + 1);
  return joins_ ? name + " after join " + std::to_string(joins_) + ">" : name + ">";
}

void SubmissionQueue::admit(std::unique_ptr<Request>& request) {
  const uint64_t hash = signature(*request);
  std::lock_guard<std::mutex> lock(mutex_);
  if (closed_) throw *closed_;
  if (request->cancelled()) throw Error(HVDTF_CANCELLED, kCancelled);
  const bool is_join = request->kind == HVDTF_JOIN, unnamed = request->name.empty();
  if (unnamed) request->name = is_join ? "<join>" : next_unnamed();
  const Key key = request->key = is_join ? kJoinKey : Key::of(request->name);
  Request& added = pending_.add(request);
  try {
    queued_.empty() && may_ask(added) ? ask(added, hash) : queued_.push_back(&added);
  } catch (...) {
    request = pending_.remove(key);
    throw;
  }
  joins_ += is_join;
  unnamed_calls_ = is_join ? 0 : unnamed_calls_ + unnamed;
}

bool SubmissionQueue::may_ask(const Request& request) const {
  return !is_holding_ && !has_joined_ && (request.kind != HVDTF_JOIN || in_table_ == 0);
}

void SubmissionQueue::ask(Request& request, uint64_t hash) {
  table_.ask(request, hash, topology_);
  ++in_table_;
  has_joined_ = request.kind == HVDTF_JOIN;
  if (has_joined_) request.ticket = 0;  // no withdrawal: other keys commit because of it
}

void SubmissionQueue::ask_for_queued() {
  for (; !queued_.empty() && may_ask(*queued_.front()); queued_.pop_front()) {
    ask(*queued_.front(), signature(*queued_.front()));
  }
}

Requests SubmissionQueue::claim(const std::vector<Match>& matches) {
  std::lock_guard<std::mutex> lock(mutex_);  // waits until their submitters are done with them
  Requests requests(matches.size());
  if (has_joined_ && !(matches[0].key == kJoinKey)) return requests;
  has_joined_ = false;
  in_table_ -= matches.size();
  for (size_t i = 0; i < matches.size(); ++i) {
    requests[i] = &pending_.at(matches[i].key);
    requests[i]->ticket = 0;  // sweeps for cancellations must not touch it any more
  }
  return requests;
}

bool SubmissionQueue::withdraw_cancelled() {
  Requests cancelled, withdrawn;
  bool retry = false;
  {
    std::lock_guard<std::mutex> lock(mutex_);
    auto first = std::stable_partition(queued_.begin(), queued_.end(),
                                       [](Request* request) { return !request->cancelled(); });
    withdrawn.assign(first, queued_.end());
    queued_.erase(first, queued_.end());
    pending_.for_each([&](Request& request) {
      if (request.ticket && request.cancelled()) cancelled.push_back(&request);
    });
    for (Request* request : cancelled) {
      auto outcome = table_.withdraw(request->key, signature(*request), request->ticket);
      if (outcome == NegotiationTable::Withdrawal::kDone) withdrawn.push_back(request), --in_table_;
      retry |= outcome == NegotiationTable::Withdrawal::kTryLater;
    }
    ask_for_queued();
  }
  for (Request* request : withdrawn) pending_.fail(*request, HVDTF_CANCELLED, kCancelled);
  return retry;
}

void SubmissionQueue::hold() {
  std::lock_guard<std::mutex> lock(mutex_);
  is_holding_ = true;
}

void SubmissionQueue::release() {
  std::lock_guard<std::mutex> lock(mutex_);
  is_holding_ = false;
  ask_for_queued();
}

void SubmissionQueue::close(const Error& error) {
  std::lock_guard<std::mutex> lock(mutex_);
  closed_ = error;
  queued_.clear();
}

}  // namespace hvdtf
