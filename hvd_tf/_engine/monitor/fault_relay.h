#pragma once

#include "monitor/mailbox.h"
#include "monitor/process_set_table.h"

namespace hvdtf {

// Passes a fatal error on: between this rank's process sets, and through rank 0 to every rank.
class FaultRelay {
 public:
  // `segment` is the global set's.
  FaultRelay(int rank, SharedSegment& segment, ProcessSetTable& process_sets, Mailbox& mailbox)
      : rank_(rank), segment_(segment), process_sets_(process_sets), mailbox_(mailbox) {}

  // Returns for how many seconds a fault has been known, if one is.
  std::optional<double> tick(double now) {
    const Fault& fault = segment_.fault();
    process_sets_.for_each([&](int, SharedSegment& other, PendingRequests&) {
      if (other.fault().raised() && !fault.raised()) segment_.raise(other.fault().message());
      if (fault.raised() && !other.fault().raised()) other.raise(fault.message());
    });
    if (!fault.raised()) return std::nullopt;
    if (!seen_at_) {
      seen_at_ = now;
      rank_ == 0 ? mailbox_.send_to_others(ControlMessage::kFault, fault.message())
                 : mailbox_.send(0, ControlMessage::kFault, fault.message());
    }
    return now - *seen_at_;
  }

  bool has_relayed() const { return seen_at_.has_value(); }

 private:
  const int rank_;
  SharedSegment& segment_;
  ProcessSetTable& process_sets_;
  Mailbox& mailbox_;
  std::optional<double> seen_at_;
};

}  // namespace hvdtf
