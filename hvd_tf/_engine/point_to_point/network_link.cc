#include "point_to_point/network_link.h"

namespace hvdtf {
namespace {
// The packets on their way to one peer, so that a slow peer holds up no other.
constexpr size_t kWindow = 64;
}  // namespace

NetworkLink::Transfer& NetworkLink::add(Queues& queues, int rank) {
  if (spares_.empty()) spares_.emplace_back(new Buffer);
  Transfer& added = queues[rank].emplace_back(Transfer{std::move(spares_.back()), 0});
  spares_.pop_back();
  return added;
}

bool NetworkLink::send(int rank, const Packet& packet, std::string_view head,
                       std::string_view tail) {
  if (outgoing_.count(rank) && outgoing_[rank].size() == kWindow) return false;
  Transfer& out = add(outgoing_, rank);
  const size_t bytes = packet.write(head, tail, &out.buffer->packet);
  out.request = channel_.send(out.buffer.get(), bytes, rank, Transfers::kPacket);
  collect(outgoing_, nullptr);  // most finish at once, and then no thread need poll for them
  return true;
}

bool NetworkLink::collect(Queues& queues, const Reader& read) {
  bool has_any = false;
  for (auto each = queues.begin(); each != queues.end();) {
    std::deque<Transfer>& queue = each->second;
    while (!queue.empty() && channel_.carrier.test(queue.front().request)) {
      std::unique_ptr<Buffer> buffer = std::move(queue.front().buffer);
      queue.pop_front();
      if (read) read(buffer->packet);
      if (spares_.size() < kWindow) spares_.push_back(std::move(buffer));
      has_any = true;
    }
    each = queue.empty() ? queues.erase(each) : std::next(each);
  }
  return has_any;
}

bool NetworkLink::receive(const Reader& read) {
  bool has_any = false;
  // A probe and not a receive from any source, for the reasons in monitor/mailbox.cc.
  for (size_t count = 0, misses = 0; count < kWindow && misses < 2; ++count) {
    const int peer = channel_.probe(Transfers::kPacket);
    misses = peer < 0 ? misses + 1 : 0;
    if (peer >= 0) {
      Transfer& in = add(incoming_, peer);
      in.request = channel_.receive(in.buffer.get(), sizeof(Buffer), peer, Transfers::kPacket);
    }
    has_any |= collect(incoming_, read);
  }
  collect(outgoing_, nullptr);
  return has_any;
}

void NetworkLink::abandon() {
  for (Queues* queues : {&incoming_, &outgoing_}) {
    for (auto& [peer, queue] : *queues) {
      for (Transfer& transfer : queue) abandoned_.push_back(std::move(transfer.buffer));
    }
    queues->clear();
  }
}

}  // namespace hvdtf
