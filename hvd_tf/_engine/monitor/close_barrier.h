#pragma once

#include "monitor/stall_inspector.h"

namespace hvdtf {

// The barrier at which ranks wait to exit or to start again. Unlike MPI_Finalize, it sleeps, and
// the stall check sees who is missing. Ranks send kClosing, rank 0 kRelease, and they kBye.
class CloseBarrier {
 public:
  // The inspector is null on all ranks but 0.
  CloseBarrier(const Topology& topology, Mailbox& mailbox, StallInspector* inspector)
      : topology_(topology), mailbox_(mailbox), inspector_(inspector) {}

  void arrive(bool is_exiting, double now) {
    const std::string mine = is_exiting ? topology_.describe(topology_.rank) : "";
    inspector_ ? count(mine, now) : mailbox_.send(0, ControlMessage::kClosing, mine);
  }

  void read(const ControlMessage& message, double now) {
    if (message.kind == ControlMessage::kClosing) return count(message.body, now);
    if (message.kind == ControlMessage::kBye) return inspector_->note_goodbye(message.source);
    exiting_rank_ = message.body;
    mailbox_.send(0, ControlMessage::kBye);
    mailbox_.close();
  }

  bool is_passed() const { return mailbox_.is_closed() && mailbox_.is_finished(); }
  // The description of a rank that is exiting, or nothing if all are starting again.
  const std::string& exiting_rank() const { return exiting_rank_; }

 private:
  void count(const std::string& exiting_rank, double now) {
    if (exiting_rank_.empty()) exiting_rank_ = exiting_rank;
    if (++arrivals_ == topology_.size) inspector_->release(exiting_rank_, now);
  }

  const Topology& topology_;
  Mailbox& mailbox_;
  StallInspector* const inspector_;
  int arrivals_ = 0;
  std::string exiting_rank_;
};

}  // namespace hvdtf
