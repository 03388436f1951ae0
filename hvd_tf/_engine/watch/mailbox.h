#pragma once

#include <list>
#include <optional>
#include <string>

#include "base/channel.h"

namespace hvdtf {

struct Letter {
  enum Kind : int32_t {
    kHello,    // both ways, at the start: opens the connection while the link is sound
    kPoll,     // from rank 0: what are you waiting for?
    kStatus,   // to rank 0
    kFault,    // both ways
    kClosing,  // to rank 0: I am at my exit, or starting again
    kRelease,  // the last letter from rank 0
    kBye,      // the last letter to rank 0
  };

  int source;
  Kind kind;
  std::string body;
};

// Letters between rank 0 and each other rank, in order. Nothing here waits for a peer.
class Mailbox {
 public:
  explicit Mailbox(const Channel& channel);

  void send(int rank, Letter::Kind kind, std::string body = "");
  void send_to_others(Letter::Kind kind, const std::string& body = "");
  std::optional<Letter> receive();
  // Whether every last letter has come, and all of ours have gone.
  bool is_finished() const { return correspondents_ == 0 && !is_transferring(); }
  bool is_transferring() const { return !incoming_.empty() || !outgoing_.empty(); }

 private:
  // MPI's status differs between libraries, so source and size travel in a message of their own.
  struct Envelope {
    int32_t source;
    Letter::Kind kind;
    uint64_t bytes;
  };
  struct Transfer {
    Envelope envelope;
    std::string body;
    std::optional<Mpi::Handle> envelope_request, body_request;
  };

  bool is_done(Transfer& transfer) const;
  void listen();

  const Channel channel_;
  int correspondents_;
  Envelope next_{};
  Mpi::Handle listening_ = 0;
  std::list<Transfer> incoming_, outgoing_;
};

}  // namespace hvdtf
