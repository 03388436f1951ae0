#pragma once

#include <vector>

#include "carrier/channel.h"

namespace hvdtf {

// A set of messages in flight. Between two ranks, messages with one tag match in the order in
// which they were posted.
//
// MPI cannot take back every message after a fault, so it only ever gets buffers of the engine's
// own, and those of a process set that has failed are never freed.
class Transfers {
 public:
  enum Tag { kOffer, kToOwner, kFromOwner, kAlltoall, kPacket };
  // Open MPI sends up to 64 KiB over TCP without a handshake. A handshake costs a round trip, and
  // queues behind the bytes that come the other way. RDMA fabrics shake hands from a few KiB, so
  // nothing may count on a send finishing before its receive has been posted.
  static constexpr size_t kMessageBytes = 60 << 10;

  explicit Transfers(const Channel& channel) : channel_(channel) {}

  // These cut the bytes into messages, so both ends must give the same size.
  void send(const char* data, size_t bytes, int rank, Tag tag) {
    for (size_t at = 0; at < bytes; at += kMessageBytes) {
      send_message(data + at, std::min(bytes - at, kMessageBytes), rank, tag);
    }
  }
  void receive(char* data, size_t bytes, int rank, Tag tag) {
    for (size_t at = 0; at < bytes; at += kMessageBytes) {
      receive_message(data + at, std::min(bytes - at, kMessageBytes), rank, tag);
    }
  }

  void send_message(const void* data, size_t bytes, int rank, Tag tag) {
    sends_.push_back(channel_.send(data, bytes, rank, tag));
  }
  void receive_message(void* data, size_t most_bytes, int rank, Tag tag) {
    receives_.push_back(channel_.receive(data, most_bytes, rank, tag));
  }

  // Makes progress without waiting: MPI's own waits spin for ever and cannot be interrupted.
  bool done() { return test_all(receives_) && test_all(sends_); }

  // Only receives can be cancelled in every MPI.
  void cancel() {
    for (Carrier::Handle& request : receives_) channel_.carrier.cancel(request);
    receives_.clear();
    sends_.clear();
  }

 private:
  bool test_all(std::vector<Carrier::Handle>& requests) const {
    while (!requests.empty() && channel_.carrier.test(requests.back())) requests.pop_back();
    return requests.empty();
  }

  const Channel channel_;
  std::vector<Carrier::Handle> sends_, receives_;
};

}  // namespace hvdtf
