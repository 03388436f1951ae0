#pragma once

#include <deque>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "carrier/channel.h"
#include "carrier/pages.h"
#include "util/polling.h"

namespace hvdtf {

struct ControlMessage {
  enum Kind : int32_t {
    kHello,         // both ways, at the start: opens the connection while the link is sound
    kPoll,          // from rank 0: what are you waiting for?
    kStatus,        // to rank 0
    kFault,         // both ways
    kRecord,        // from rank 0: start the timeline, or stop it if the body is empty
    kRecordAnswer,  // to rank 0, after the last events if it has stopped
    kEvents,        // to rank 0, for the timeline
    kClosing,       // to rank 0: I am at my exit, or starting again
    kRelease,       // the last message from rank 0
    kBye,           // the last message to rank 0
  };

  int source;
  Kind kind;
  std::string body;
};

// Control messages between rank 0 and each other rank, in order. Nothing here waits for a peer,
// and a call's work grows with the messages in flight, not with the ranks.
class Mailbox {
 public:
  explicit Mailbox(const Channel& channel);

  // These do nothing once this rank has sent its last message.
  void send(int rank, ControlMessage::Kind kind, const std::string& body = "");
  void send_to_others(ControlMessage::Kind kind, const std::string& body = "");
  void close() { is_closed_ = true; }
  bool is_closed() const { return is_closed_; }

  std::vector<ControlMessage> receive();
  // Whether every peer's last message has come, and all of ours have gone.
  bool is_finished() const { return open_peers_ == 0 && outgoing_.empty(); }
  bool is_transferring() const { return !outgoing_.empty() || !incoming_.empty(); }
  // When this rank last sent something that is not routine.
  Clock::time_point last_sent() const { return last_sent_; }

 private:
  // A body's size travels in a message of its own, which is simpler than reading it from a status.
  struct Envelope {
    uint64_t kind;
    uint64_t bytes;
  };
  struct Transfer {
    Envelope envelope;
    Pages body;
    std::optional<Carrier::Handle> envelope_request, body_request;
  };

  bool is_done(std::optional<Carrier::Handle>& request) const;
  bool has_arrived(Transfer& in, int peer) const;

  const Channel channel_;
  std::map<int, std::deque<Transfer>> incoming_;  // by peer
  std::list<Transfer> outgoing_;
  int open_peers_;
  bool is_closed_ = false;
  Clock::time_point last_sent_ = Clock::now();
};

}  // namespace hvdtf
