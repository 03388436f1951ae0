#include "watch/timeline.h"

namespace hvdtf {
namespace {
// A rank that does not answer is for the stall check to report.
constexpr Duration kLongestWait = 5s;
}  // namespace

void Timeline::start(bool marks_batches) {
  events_.emplace(topology_, zero_, marks_batches);
  recorder_.is_on = true;
}

void Timeline::set(const hvdtf_timeline& wish) {
  std::unique_lock<std::mutex> lock(mutex_);
  zero_ = Clock::time_point(Duration(wish.zero));
  if (wish.file >= 0) file_.emplace(wish.file);
  wish.records ? start(wish.marks_batches) : void(recorder_.is_on = false);
  must_tell_ = wish.tells_others;
  lock.unlock();

  const auto deadline = Clock::now() + kLongestWait;
  poll_until([&] {
    std::lock_guard<std::mutex> look(mutex_);
    return (!must_tell_ && unanswered_ == 0) || Clock::now() > deadline;
  });
  lock.lock();
  if (!wish.records) file_.reset();
}

void Timeline::tick() {
  std::lock_guard<std::mutex> lock(mutex_);
  hand_over(Letter::kEvents);
  if (!std::exchange(must_tell_, false)) return;
  mailbox_.send_to_others(Letter::kRecord, recorder_.is_on ? "on" : "");
  unanswered_ += topology_.size - 1;
}

void Timeline::read(const Letter& letter) {
  std::lock_guard<std::mutex> lock(mutex_);
  if (letter.kind == Letter::kRecord) {
    letter.body.empty() ? void(recorder_.is_on = false) : start(false);
    return hand_over(Letter::kRecordAnswer);
  }
  if (file_) file_->append(letter.body);
  unanswered_ -= letter.kind == Letter::kRecordAnswer;
}

void Timeline::hand_over(Letter::Kind kind) {
  std::string events = events_ ? events_->format(recorder_.take()) : "";
  if (file_) file_->append(events);
  if (topology_.rank == 0 || (events.empty() && kind == Letter::kEvents)) return;
  mailbox_.send(0, kind, std::move(events));
}

}  // namespace hvdtf
