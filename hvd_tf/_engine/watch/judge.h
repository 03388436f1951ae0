#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>

#include "watch/mailbox.h"
#include "watch/roster.h"
#include "watch/status.h"

namespace hvdtf {

// In seconds. The first three are the settings; the rest follow from the shortest of them, so
// that silence is already known when a report is due.
struct Patience {
  explicit Patience(const hvdtf_config& config)
      : report(config.report_seconds),
        hopeless(config.hopeless_seconds),
        limit(config.limit_seconds),
        suspicion(std::min({report, hopeless, limit}) / 4),
        period(std::clamp(suspicion / 2, 0.1, 2.0)),
        silence(std::clamp(suspicion * 2, 1.0, 30.0)) {}

  bool gives_up_on_silence(double waited, double silent_for) const {
    return waited >= limit || (waited >= hopeless && silent_for >= hopeless / 2);
  }

  double report;
  double hopeless;
  double limit;
  double suspicion;  // a wait this long makes rank 0 poll everyone
  double period;     // between polls
  double silence;    // a rank that has not answered for this long is not responding
};

// Rank 0's view of the job. While any rank has waited for long, it polls them all, reports, and
// decides whether to end the job. It needs no rank to answer.
class Judge {
 public:
  Judge(const Topology& topology, const Patience& patience, Mailbox& mailbox, const Roster& roster);

  void hear(int rank, Status status);
  void hear_bye(int rank) { asked_at_[rank].reset(); }
  // Tells the other ranks that they may go. They are not polled again.
  void release(const std::string& body, double now);
  // Returns why the job must end, if it must.
  std::optional<std::string> deliberate(double now);

 private:
  enum class Verdict { kBusyPeer, kDeadlock, kSilence };

  void ask(int rank, Letter::Kind kind, const std::string& body, double now);
  void report(Verdict verdict, double waited, const std::vector<int>& silent);

  const Topology& topology_;
  const Patience& patience_;
  Mailbox& mailbox_;
  const Roster& roster_;
  std::vector<Status> statuses_;
  std::vector<std::optional<double>> asked_at_;  // set while an answer is due
  std::optional<double> watching_since_;
  std::set<Verdict> reported_;
  bool released_ = false;
};

}  // namespace hvdtf
