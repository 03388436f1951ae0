#pragma once

#include <cmath>

#include "monitor/mailbox.h"
#include "monitor/stall_limits.h"
#include "monitor/stall_report.h"
#include "monitor/wait_tracker.h"

namespace hvdtf {

// The stall check of every other rank. It reports a long wait to rank 0, which then polls for as
// long as anyone waits. If no poll comes, rank 0 itself is not responding.
class RankZeroCheck {
 public:
  RankZeroCheck(const Topology& topology, const StallLimits& limits, Mailbox& mailbox,
                SharedSegment& segment, const WaitTracker& waits)
      : topology_(topology), limits_(limits), mailbox_(mailbox), segment_(segment), waits_(waits) {}

  void answer_poll(double now) {
    last_poll_ = now;
    unanswered_since_.reset();
    send_status();
  }

  // Returns why the job must end, if it must.
  std::optional<std::string> inspect(double now) {
    const Status::Times times = waits_.times();
    const double waited = std::max(times.waited, times.leaving);
    if (waited < limits_.poll_after) {
      unanswered_since_.reset();
    } else if (!unanswered_since_ && now - last_poll_ > 2 * limits_.period) {
      unanswered_since_ = now;
      send_status();
    }
    const double silent_for = now - unanswered_since_.value_or(now);
    if (silent_for < limits_.silence) return std::nullopt;
    const std::string silence = report_silence(topology_, {0});
    if (waited >= limits_.report && segment_.is_first_to_report()) {
      announce(text("stalled for ", std::lround(waited), " s. ", silence));
    }
    if (!limits_.gives_up_on_silence(waited, silent_for)) return std::nullopt;
    return silence;
  }

 private:
  void send_status() { mailbox_.send(0, ControlMessage::kStatus, waits_.status().encode()); }

  const Topology& topology_;
  const StallLimits& limits_;
  Mailbox& mailbox_;
  SharedSegment& segment_;
  const WaitTracker& waits_;
  std::optional<double> unanswered_since_;
  double last_poll_ = -INFINITY;
};

}  // namespace hvdtf
