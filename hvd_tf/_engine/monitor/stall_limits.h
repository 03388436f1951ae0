#pragma once

#include <algorithm>

#include "hvdtf.h"

namespace hvdtf {

// In seconds. The first three are the settings; the rest follow from the shortest of them, so
// that silence is already known when a report is due.
struct StallLimits {
  explicit StallLimits(const hvdtf_config& config)
      : report(config.report_seconds),
        deadlock(config.deadlock_seconds),
        limit(config.limit_seconds),
        poll_after(std::min({report, deadlock, limit}) / 4),
        period(std::clamp(poll_after / 2, 0.1, 2.0)),
        silence(std::clamp(poll_after * 2, 1.0, 30.0)) {}

  bool gives_up_on_silence(double waited, double silent_for) const {
    return waited >= limit || (waited >= deadlock && silent_for >= deadlock / 2);
  }

  double report;
  double deadlock;
  double limit;
  double poll_after;  // a wait this long makes rank 0 poll everyone
  double period;      // between polls
  double silence;     // a rank that has not answered for this long is not responding
};

}  // namespace hvdtf
