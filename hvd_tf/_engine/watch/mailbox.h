#pragma once

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "base/channel.h"

namespace hvdtf {

struct Letter {
  enum Kind : int32_t {
    kHello,         // both ways, at the start: opens the connection while the link is sound
    kPoll,          // from rank 0: what are you waiting for?
    kStatus,        // to rank 0
    kFault,         // both ways
    kRecord,        // from rank 0: start the timeline, or stop it if the body is empty
    kRecordAnswer,  // to rank 0, with events
    kEvents,        // to rank 0, for the timeline
    kClosing,       // to rank 0: I am at my exit, or starting again
    kRelease,       // the last letter from rank 0
    kBye,           // the last letter to rank 0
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
  std::vector<Letter> receive();
  // Whether every last letter has come, and all of ours have gone.
  bool is_finished() const { return incoming_.empty() && outgoing_.empty(); }
  bool is_transferring() const;

 private:
  // MPI's status differs between libraries, so the size travels in a message of its own.
  struct Envelope {
    uint64_t kind;
    uint64_t bytes;
  };
  struct Transfer {
    int peer;
    Envelope envelope;
    std::string body;
    std::optional<Mpi::Handle> envelope_request, body_request;
  };

  bool is_done(std::optional<Mpi::Handle>& request) const;
  void listen(Transfer& in) const;
  bool has_arrived(Transfer& in) const;

  const Channel channel_;
  // One for each peer. With MPI_ANY_SOURCE, MPICH 5 on UCX missed letters from other hosts.
  std::list<Transfer> incoming_;
  std::list<Transfer> outgoing_;
};

}  // namespace hvdtf
