#include "watch/judge.h"

#include "base/error.h"
#include "watch/report.h"

namespace hvdtf {

Judge::Judge(const Topology& topology, const Patience& patience, Mailbox& mailbox,
             const Roster& roster)
    : topology_(topology),
      patience_(patience),
      mailbox_(mailbox),
      roster_(roster),
      statuses_(topology.size),
      asked_at_(topology.size) {}

void Judge::hear(int rank, Status status) {
  statuses_[rank] = std::move(status);
  if (!released_) asked_at_[rank].reset();
}

void Judge::ask(int rank, Letter::Kind kind, const std::string& body, double now) {
  mailbox_.send(rank, kind, body);
  asked_at_[rank] = now;
}

void Judge::release(const std::string& body, double now) {
  released_ = true;
  for (int rank = 1; rank < topology_.size; ++rank) ask(rank, Letter::kRelease, body, now);
}

std::optional<std::string> Judge::deliberate(double now) {
  std::vector<int> silent;
  bool has_late_answers = false;
  double silent_for = 0, longest = 0, for_tensors = 0, all_stuck = INFINITY;
  for (int rank = 0; rank < topology_.size; ++rank) {
    double delay = now - asked_at_[rank].value_or(now);
    if (delay >= patience_.silence) {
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
  if (longest < patience_.suspicion) {
    watching_since_.reset();
    reported_.clear();
    return std::nullopt;
  }
  if (!watching_since_) watching_since_ = now;
  for (int rank = 1; rank < topology_.size && !released_; ++rank) {
    if (!asked_at_[rank]) ask(rank, Letter::kPoll, "", now);
  }
  if (silent.empty() && (has_late_answers || now - *watching_since_ < 0.3)) return std::nullopt;

  Verdict verdict = !silent.empty()                ? Verdict::kSilence
                    : all_stuck > patience_.period ? Verdict::kDeadlock
                                                   : Verdict::kBusyPeer;
  std::optional<std::string> reason;
  if (!silent.empty() && patience_.gives_up_on_silence(longest, silent_for)) {
    reason = report_silence(topology_, silent);
  } else if (for_tensors >= patience_.limit) {
    reason = text("a wait has passed the ", patience_.limit,
                  " s of HOROVOD_STALL_SHUTDOWN_TIME_SECONDS.");
  } else if (all_stuck >= patience_.hopeless) {
    reason = text("every rank has been waiting for ", patience_.hopeless, " s.");
  }
  if ((reason || longest >= patience_.report) && reported_.insert(verdict).second) {
    report(verdict, longest, silent);
  }
  return reason;
}

void Judge::report(Verdict verdict, double waited, const std::vector<int>& silent) {
  std::string waits = report_waits(statuses_, silent, roster_);
  long seconds = std::lround(waited);
  if (verdict == Verdict::kSilence) {
    announce(text("stalled for ", seconds, " s. ", report_silence(topology_, silent), waits));
  } else if (verdict == Verdict::kDeadlock) {
    announce(text("stalled for ", seconds, " s. Every rank is waiting for another.", waits,
                  "\n  Every rank must run the same collectives, under the same names."));
  } else {
    announce(text("notice: some ranks have waited ", seconds, " s for others, which are alive. ",
                  "That is normal while one evaluates or saves.", waits));
  }
}

}  // namespace hvdtf
