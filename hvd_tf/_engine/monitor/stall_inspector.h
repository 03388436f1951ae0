#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>

#include "monitor/mailbox.h"
#include "monitor/process_set_table.h"
#include "monitor/stall_limits.h"
#include "monitor/status.h"

namespace hvdtf {

// Rank 0's view of the job. While any rank has waited for long, it polls them all, reports, and
// decides whether to end the job. It needs no rank to answer.
class StallInspector {
 public:
  StallInspector(const Topology& topology, const StallLimits& limits, Mailbox& mailbox,
                 const ProcessSetTable& process_sets);

  void update(int rank, Status status);
  void note_goodbye(int rank) { asked_at_[rank].reset(); }
  // Tells the other ranks that they may exit or start again. They are not polled after that.
  void release(const std::string& body, double now);
  // Returns why the job must end, if it must.
  std::optional<std::string> inspect(double now);

 private:
  enum class StallKind { kBusyPeer, kDeadlock, kSilence };

  void ask(int rank, ControlMessage::Kind kind, const std::string& body, double now);
  void report(StallKind kind, double waited, const std::vector<int>& silent);

  const Topology& topology_;
  const StallLimits& limits_;
  Mailbox& mailbox_;
  const ProcessSetTable& process_sets_;
  std::vector<Status> statuses_;
  std::vector<std::optional<double>> asked_at_;  // set while an answer is due
  std::optional<double> watching_since_;
  std::set<StallKind> reported_;
  bool is_quiet_ = true;  // no rank is known to have waited for long
};

}  // namespace hvdtf
