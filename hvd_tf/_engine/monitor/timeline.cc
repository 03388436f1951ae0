#include "monitor/timeline.h"

namespace hvdtf {
namespace {
// A rank that does not answer is for the stall check to report.
constexpr Duration kLongestWait = 5s;
}  // namespace

template <class Condition>
void Timeline::wait_until(Condition condition) {
  const auto deadline = Clock::now() + kLongestWait;
  poll_until([&] {
    std::lock_guard<std::mutex> lock(mutex_);
    return condition() || Clock::now() > deadline;
  });
}

void Timeline::switch_to(bool records) {
  recordings_ += records;
  recorder_.is_on = records;
}

void Timeline::set(const hvdtf_timeline& wish) {
  std::unique_lock<std::mutex> lock(mutex_);
  if (wish.file >= 0) file_.emplace(wish.file);
  switch_to(wish.records);
  must_tell_ = wish.tells_others;
  lock.unlock();
  wait_until([&] {
    return !must_tell_ && unanswered_ == 0 && (wish.records || (is_drained() && events_.empty()));
  });
  lock.lock();
  if (!wish.records) file_.reset();
}

void Timeline::finish() {
  wait_until([&] { return is_drained(); });
  std::lock_guard<std::mutex> lock(mutex_);
  is_finished_ = true;
}

long Timeline::take_records(const hvdtf_record** records) {
  std::lock_guard<std::mutex> lock(mutex_);
  if (is_finished_) return -1;
  taken_ = recorder_.take();
  taken_views_.clear();
  auto nanoseconds = [](Clock::time_point time) {
    return Duration(time.time_since_epoch()).count();
  };
  for (const Recorder::Record& r : taken_) {
    taken_views_.push_back({r.name.data(), r.name.size(), kind_name(r.kind), r.set, r.peer,
                            recordings_, r.number, r.bytes, nanoseconds(r.called),
                            nanoseconds(r.started), nanoseconds(r.finished)});
  }
  *records = taken_views_.data();
  return taken_.size();
}

void Timeline::write_events(const char* events) {
  std::lock_guard<std::mutex> lock(mutex_);
  events_ += events;
  taken_.clear();
}

void Timeline::tick() {
  std::lock_guard<std::mutex> lock(mutex_);
  std::string events = std::exchange(events_, {});
  if (file_) file_->append(events);
  if (topology_.rank != 0 && !events.empty())
    mailbox_.send(0, ControlMessage::kEvents, std::move(events));
  for (; answers_owed_ > 0 && (recorder_.is_on || is_drained()); --answers_owed_) {
    mailbox_.send(0, ControlMessage::kRecordAnswer);
  }
  if (!std::exchange(must_tell_, false)) return;
  mailbox_.send_to_others(ControlMessage::kRecord, recorder_.is_on ? "on" : "");
  unanswered_ += topology_.size - 1;
}

void Timeline::read(const ControlMessage& message) {
  std::lock_guard<std::mutex> lock(mutex_);
  if (message.kind == ControlMessage::kRecord) {
    switch_to(!message.body.empty());
    ++answers_owed_;
  } else if (message.kind == ControlMessage::kRecordAnswer) {
    --unanswered_;
  } else if (file_) {
    file_->append(message.body);
  }
}

}  // namespace hvdtf
