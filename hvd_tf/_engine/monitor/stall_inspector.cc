#include "monitor/stall_inspector.h"

#include "monitor/stall_report.h"
#include "util/error.h"

namespace hvdtf {

StallInspector::StallInspector(const Topology& topology, const StallLimits& limits,
                               Mailbox& mailbox, const ProcessSetTable& process_sets)
    : topology_(topology),
      limits_(limits),
      mailbox_(mailbox),
      process_sets_(process_sets),
      statuses_(topology.size),
      asked_at_(topology.size) {}

void StallInspector::update(int rank, Status status) {
  is_quiet_ &= status.longest() < limits_.poll_after;
  statuses_[rank] = std::move(status);
  if (!mailbox_.is_closed()) asked_at_[rank].reset();
}

void StallInspector::ask(int rank, ControlMessage::Kind kind, const std::string& body, double now) {
  mailbox_.send(rank, kind, body);
  asked_at_[rank] = now;
}

void StallInspector::release(const std::string& body, double now) {
  for (int rank = 1; rank < topology_.size; ++rank) ask(rank, ControlMessage::kRelease, body, now);
  mailbox_.close();
}

std::optional<std::string> StallInspector::inspect(double now) {
  if (is_quiet_) return std::nullopt;
  std::vector<int> silent;
  bool has_late_answers = false;
  double silent_for = 0, longest = 0, for_tensors = 0, all_stuck = INFINITY;
  for (int rank = 0; rank < topology_.size; ++rank) {
    double delay = now - asked_at_[rank].value_or(now);
    if (delay >= limits_.silence) {
      silent.push_back(rank);
      silent_for = std::max(silent_for, delay);
      statuses_[rank] = {};
    } else if (delay > 0.25) {
      has_late_answers = true;
    }
    longest = std::max(longest, statuses_[rank].longest());
    for_tensors = std::max(for_tensors, statuses_[rank].times.waited);
    all_stuck = std::min(all_stuck, statuses_[rank].times.stuck);
  }
  if (longest < limits_.poll_after) {
    is_quiet_ = true;
    watching_since_.reset();
    reported_.clear();
    return std::nullopt;
  }
  if (!watching_since_) watching_since_ = now;
  for (int rank = 1; rank < topology_.size && !mailbox_.is_closed(); ++rank) {
    if (!asked_at_[rank]) ask(rank, ControlMessage::kPoll, "", now);
  }
  if (silent.empty() && (has_late_answers || now - *watching_since_ < 0.3)) return std::nullopt;

  StallKind kind = !silent.empty()              ? StallKind::kSilence
                   : all_stuck > limits_.period ? StallKind::kDeadlock
                                                : StallKind::kBusyPeer;
  std::optional<std::string> reason;
  if (!silent.empty() && limits_.gives_up_on_silence(longest, silent_for)) {
    reason = report_silence(topology_, silent);
  } else if (for_tensors >= limits_.limit) {
    reason =
        text("a wait has passed the ", limits_.limit, " s of HOROVOD_STALL_SHUTDOWN_TIME_SECONDS.");
  } else if (all_stuck >= limits_.deadlock) {
    reason = text("every rank has been waiting for ", limits_.deadlock, " s.");
  }
  if ((reason || longest >= limits_.report) && reported_.insert(kind).second) {
    report(kind, longest, silent);
  }
  return reason;
}

void StallInspector::report(StallKind kind, double waited, const std::vector<int>& silent) {
  std::string waits = report_waits(statuses_, silent, process_sets_);
  long seconds = std::lround(waited);
  if (kind == StallKind::kSilence) {
    announce(text("stalled for ", seconds, " s. ", report_silence(topology_, silent), waits));
  } else if (kind == StallKind::kDeadlock) {
    announce(text("stalled for ", seconds, " s. Every rank is waiting for another.", waits,
                  "\n  Every rank must run the same collectives, under the same names."));
  } else {
    announce(text("notice: some ranks have waited ", seconds, " s for others, which are alive. ",
                  "That is normal while one evaluates or saves.", waits));
  }
}

}  // namespace hvdtf
