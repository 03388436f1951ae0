#include "monitor/wait_tracker.h"

namespace hvdtf {

double WaitTracker::tick() {
  const auto real_now = Clock::now();
  now_ += std::min(std::chrono::duration<double>(real_now - last_tick_).count(), 0.5);
  last_tick_ = real_now;
  process_sets_.clock = now_;
  uint64_t steps = process_sets_.message_progress;
  process_sets_.for_each(
      [&](int, SharedSegment& segment, PendingRequests&) { steps += segment.barrier.step(); });
  if (steps != last_step_) last_step_ = steps, last_progress_ = now_;
  return now_;
}

Status::Times WaitTracker::times() const {
  double oldest = now_, leaving_since = leaving_since_;
  process_sets_.for_each_request([&](int, const Request& request) {
    // A joined rank is not kept waiting while the others train.
    double since = std::max(request.submitted, request.kind == HVDTF_JOIN ? last_progress_ : 0);
    oldest = std::min(oldest, since);
  });
  return {now_ - oldest, now_ - std::max(oldest, last_progress_),
          leaving_since < 0 ? 0 : now_ - leaving_since};
}

Status WaitTracker::status() const {
  std::multimap<double, Status::Wait> by_age;
  process_sets_.for_each_request([&](int set, const Request& request) {
    const int peer = is_message(request.kind) ? request.root : 0;
    by_age.insert({request.submitted, {request.kind, request.name, request.origin, set, peer}});
  });
  Status result{times(), {}};
  for (auto& [submitted, wait] : by_age) result.waits.push_back(std::move(wait));
  return result;
}

}  // namespace hvdtf
