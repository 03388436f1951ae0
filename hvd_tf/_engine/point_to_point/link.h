#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string_view>

namespace hvdtf {

// The unit that links carry. Its body follows it in memory.
struct Packet {
  enum Kind : int32_t {
    kHello,      // from a rank that waits for a message: tell me when you leave
    kOffer,      // describes a message. A small one's bytes follow
    kWithdraw,   // the same description: drop that offer, unless it is matched already
    kDelivered,  // answers an offer that held its bytes
    kAccept,     // answers any other: send the bytes
    kPropose,    // answers it instead with the terms for NCCL
    kLaunch,     // answers those with the sender's. Both ranks must now call NCCL
    kRefuse,     // answers an offer with a status and a reason
    kData,       // the next bytes of an accepted message
    kGoodbye,    // the last packet from one rank to another
  };

  std::string_view body() const { return {reinterpret_cast<const char*>(this + 1), body_bytes}; }
  // Writes this packet, with a body in two parts, and returns its whole size.
  size_t write(std::string_view head, std::string_view tail, Packet* to) const {
    *to = {kind, source, number, head.size() + tail.size()};
    char* body = reinterpret_cast<char*>(to + 1);
    std::copy(tail.begin(), tail.end(), std::copy(head.begin(), head.end(), body));
    return sizeof(Packet) + to->body_bytes;
  }

  Kind kind;
  int32_t source;
  uint64_t number;  // of the message, as its sender counts
  uint64_t body_bytes = 0;
};

// Carries packets between ranks of the job, in order for each pair. It copies them, so it never
// holds a caller's memory, and no call waits.
class Link {
 public:
  using Reader = std::function<void(const Packet&)>;

  virtual size_t most_body_bytes() const = 0;
  // Returns false if there is no room just now.
  virtual bool send(int rank, const Packet& packet, std::string_view head,
                    std::string_view tail) = 0;
  // Reads a bounded number of packets, and returns whether there were any.
  virtual bool receive(const Reader& read) = 0;

 protected:
  ~Link() = default;
};

}  // namespace hvdtf
