#include "order/desk.h"

#include "order/signature.h"

namespace hvdtf {
namespace {
constexpr char kCancelled[] = "cancelled before every rank had asked for it";
}

std::string Desk::next_unnamed() const {
  std::string name = "<unnamed call " + std::to_string(unnamed_calls_ + 1);
  return joins_ ? name + " after join " + std::to_string(joins_) + ">" : name + ">";
}

void Desk::admit(std::unique_ptr<Request>& request) {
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

bool Desk::may_ask(const Request& request) const {
  return !is_holding_ && !has_joined_ && (request.kind != HVDTF_JOIN || on_board_ == 0);
}

void Desk::ask(Request& request, uint64_t hash) {
  board_.ask(request.key, hash, request.ticket);
  ++on_board_;
  has_joined_ = request.kind == HVDTF_JOIN;
  if (has_joined_) request.ticket = 0;  // other keys may be committed on the strength of it
}

void Desk::ask_for_queued() {
  for (; !queued_.empty() && may_ask(*queued_.front()); queued_.pop_front()) {
    ask(*queued_.front(), signature(*queued_.front()));
  }
}

Requests Desk::claim(const std::vector<Match>& matches) {
  std::lock_guard<std::mutex> lock(mutex_);  // their submitters have let go of them
  Requests requests(matches.size());
  if (has_joined_ && !(matches[0].key == kJoinKey)) return requests;
  has_joined_ = false;
  on_board_ -= matches.size();
  for (size_t i = 0; i < matches.size(); ++i) {
    requests[i] = &pending_.at(matches[i].key);
    requests[i]->ticket = 0;  // sweeps for cancellations must not touch it any more
  }
  return requests;
}

bool Desk::withdraw_cancelled() {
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
      auto outcome = board_.withdraw(request->key, signature(*request), request->ticket);
      if (outcome == Board::Withdrawal::kDone) withdrawn.push_back(request), --on_board_;
      retry |= outcome == Board::Withdrawal::kTryLater;
    }
    ask_for_queued();
  }
  for (Request* request : withdrawn) pending_.fail(*request, HVDTF_CANCELLED, kCancelled);
  return retry;
}

void Desk::hold() {
  std::lock_guard<std::mutex> lock(mutex_);
  is_holding_ = true;
}

void Desk::release() {
  std::lock_guard<std::mutex> lock(mutex_);
  is_holding_ = false;
  ask_for_queued();
}

void Desk::close(const Error& error) {
  std::lock_guard<std::mutex> lock(mutex_);
  closed_ = error;
  queued_.clear();
}

}  // namespace hvdtf
