#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "carrier/pages.h"
#include "carrier/transfers.h"
#include "point_to_point/link.h"

namespace hvdtf {

// Between hosts. Each packet is one MPI message, in a buffer of the link's own.
class NetworkLink final : public Link {
 public:
  explicit NetworkLink(const Channel& channel) : channel_(channel) {}

  size_t most_body_bytes() const override { return sizeof(Buffer::body); }
  bool send(int rank, const Packet& packet, std::string_view head, std::string_view tail) override;
  bool receive(const Reader& read) override;

  // Whether MPI holds any buffer. If so, receive() must be called again.
  bool is_transferring() const { return !outgoing_.empty() || !incoming_.empty(); }
  // After a fault. MPI cannot take back every message, so their buffers stay.
  void abandon();

 private:
  struct Buffer : OnOwnPages {
    Packet packet;
    char body[Transfers::kMessageBytes - sizeof(Packet)];
  };
  struct Transfer {
    std::unique_ptr<Buffer> buffer;
    Carrier::Handle request;
  };
  using Queues = std::map<int, std::deque<Transfer>>;  // by peer; none is empty

  Transfer& add(Queues& queues, int rank);
  // Takes the finished transfers from the front of each queue. Returns whether there were any.
  bool collect(Queues& queues, const Reader& read);

  const Channel channel_;
  Queues outgoing_, incoming_;
  std::vector<std::unique_ptr<Buffer>> spares_, abandoned_;
};

}  // namespace hvdtf
