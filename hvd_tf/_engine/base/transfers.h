#pragma once

#include <vector>

#include "base/bell.h"
#include "base/channel.h"
#include "base/fault.h"

namespace hvdtf {

// Messages in flight between hosts. Between two ranks, messages with one tag match in the order in
// which they were posted.
class Transfers {
 public:
  enum Tag { kOffer, kToOwner, kFromOwner, kBlock };

  explicit Transfers(const Channel& channel) : channel_(channel) {}

  // Between leaders. Both ends must give the same size.
  void send(const char* data, size_t bytes, int host, Tag tag) {
    for (size_t at = 0; at < bytes; at += kEagerBytes) {
      send_to_rank(data + at, std::min(bytes - at, kEagerBytes), leader(host), tag);
    }
  }
  void receive(char* data, size_t bytes, int host, Tag tag) {
    for (size_t at = 0; at < bytes; at += kEagerBytes) {
      receive_from_rank(data + at, std::min(bytes - at, kEagerBytes), leader(host), tag);
    }
  }
  int leader(int host) const { return channel_.topology.hosts[host].front(); }

  void send_to_rank(const void* data, size_t bytes, int rank, Tag tag) {
    if (bytes > 0) requests_.push_back(channel_.mpi.send(data, bytes, rank, tag, channel_.comm));
  }
  void receive_from_rank(void* data, size_t bytes, int rank, Tag tag) {
    if (bytes > 0) requests_.push_back(channel_.mpi.receive(data, bytes, rank, tag, channel_.comm));
  }
  bool done() {
    while (!requests_.empty() && channel_.mpi.test(requests_.back())) requests_.pop_back();
    return requests_.empty();
  }

  // MPI's own waits spin for ever and cannot be interrupted.
  void wait(const Fault& fault) {
    poll_until([&] { return done() || (fault.check(), false); });
  }

 private:
  // Open MPI sends up to 64 KiB over TCP without a handshake. One would queue behind the bytes
  // coming the other way, and leave the link idle for a quarter of the time.
  static constexpr size_t kEagerBytes = 60 << 10;

  const Channel channel_;
  std::vector<Mpi::Handle> requests_;
};

}  // namespace hvdtf
