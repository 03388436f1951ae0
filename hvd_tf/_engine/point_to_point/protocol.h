#pragma once

#include <set>

#include "point_to_point/gpu_messages.h"
#include "point_to_point/matcher.h"
#include "point_to_point/network_link.h"
#include "point_to_point/shm_link.h"
#include "request/pending.h"

namespace hvdtf {

// One rank's side of every send and receive. One thread at a time may use it, and no call waits.
//
// A sender offers a message, and the receiver answers once a receive matches it. The receiver alone
// decides, also on a withdrawal, so the two ranks never differ on what was delivered.
//
// Between two GPUs, the receiver's answer proposes a turn for NCCL, and the sender's reply fixes
// it. From that reply on, the message goes through even if one of the two leaves.
//
// Ranks that have exchanged any packet end with a goodbye each way, after which nothing is in
// flight between them. Other pairs send nothing, so leaving costs most jobs no message.
class Protocol {
 public:
  Protocol(const Channel& channel, ShmLink& shm, GpuMessages& gpu, PendingRequests& pending);

  void start(Request& request);
  // Moves a bounded number of packets, and returns whether there were any.
  bool progress();
  // Withdraws the unmatched requests that are cancelled, or that belong to this process set.
  void withdraw(int removed_set);
  // Fails what is unmatched. From now on, this rank answers every peer with a goodbye.
  void leave();
  // After a fault. The caller fails the requests.
  void abandon() { network_.abandon(); }

  // Whether something is due that wakes no thread: room in an inbox, a copy from the GPU, or
  // anything from MPI.
  bool needs_polling() const;
  // Whether every goodbye has come and gone.
  bool is_drained() const { return open_peers_ == 0 && !needs_polling(); }

 private:
  struct Control {
    Packet::Kind kind;
    uint64_t number;
    std::string head;
    std::string_view tail;  // in a send's own tensor
  };
  struct Offered {
    Request* request;
    bool is_withdrawing;
  };
  // An accepted message, of which some bytes have yet to move.
  struct Stream {
    Request* request;
    size_t moved = 0;
    std::unique_ptr<char[]> staged = nullptr;  // stands for a tensor in device memory
  };
  struct Peer {
    std::deque<Control> controls;  // they overtake data, so small messages pass large ones
    std::deque<Stream> outgoing;
    std::map<uint64_t, Stream> incoming;                 // by the message's number
    std::map<uint64_t, Offered> offered;                 // likewise
    std::map<uint64_t, GpuMessages::Transfer> proposed;  // likewise
    bool has_our_goodbye = false;
    bool has_left = false;
  };

  Link& link_to(int rank);
  Peer& peer(int rank);
  void post(int rank, Packet::Kind kind, uint64_t number = 0, std::string head = "",
            std::string_view tail = {});
  bool flush(int rank);

  void start_send(Request& request);
  void start_receive(Request& request);
  void read(const Packet& packet);
  void read_offer(const Packet& packet);
  void read_answer(const Packet& packet);
  void read_launch(const Packet& packet);
  void read_data(const Packet& packet);
  void read_goodbye(int rank);
  // `bytes` is empty unless the offer held the whole message.
  void deliver(const Matcher::Offer& offer, std::string_view bytes, Request& receive);
  // Takes the next bytes of a receive, and returns whether they were the last.
  bool fill(Stream& stream, std::string_view bytes);
  void start_stream(Stream stream);
  void post_terms(Packet::Kind kind, uint64_t number, const GpuMessages::Transfer& transfer);
  void refuse(const Matcher::Offer& offer, hvdtf_status status, const std::string& reason);

  void say_goodbye(int rank);
  bool have_all_left(const Request& request) const;
  void fail_for_leaving(Request& request, int rank);

  const Topology& topology_;
  ShmLink& shm_;
  NetworkLink network_;
  GpuMessages& gpu_;
  PendingRequests& pending_;
  const Link::Reader reader_;
  Matcher matcher_;
  std::map<int, Peer> peers_;
  std::set<int> unflushed_;  // the peers for which packets are waiting
  int open_peers_ = 0;       // those whose goodbye has yet to come
  bool has_left_ = false;
};

}  // namespace hvdtf
