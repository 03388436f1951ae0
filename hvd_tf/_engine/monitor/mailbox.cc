#include "monitor/mailbox.h"

namespace hvdtf {
namespace {
enum Tag { kEnvelope, kBody };
}

Mailbox::Mailbox(const Channel& channel)
    : channel_(channel), open_peers_(channel.topology.rank == 0 ? channel.topology.size - 1 : 1) {
  channel.topology.rank == 0 ? send_to_others(ControlMessage::kHello)
                             : send(0, ControlMessage::kHello);
}

void Mailbox::send(int rank, ControlMessage::Kind kind, const std::string& body) {
  if (is_closed_) return;
  if (kind != ControlMessage::kPoll && kind != ControlMessage::kStatus) last_sent_ = Clock::now();
  Transfer& out = outgoing_.emplace_back();
  out.envelope = {static_cast<uint64_t>(kind), body.size()};
  out.body.assign(body.begin(), body.end());
  out.envelope_request = channel_.send(&out.envelope, sizeof(Envelope), rank, kEnvelope);
  if (out.body.empty()) return;
  out.body_request = channel_.send(out.body.data(), out.body.size(), rank, kBody);
}

void Mailbox::send_to_others(ControlMessage::Kind kind, const std::string& body) {
  for (int rank = 1; rank < channel_.topology.size; ++rank) send(rank, kind, body);
}

bool Mailbox::is_done(std::optional<Carrier::Handle>& request) const {
  if (request && channel_.carrier.test(*request)) request.reset();
  return !request;
}

bool Mailbox::has_arrived(Transfer& in, int peer) const {
  if (!is_done(in.envelope_request)) return false;
  if (in.body.size() < in.envelope.bytes) {
    in.body.resize(in.envelope.bytes);
    in.body_request = channel_.receive(in.body.data(), in.body.size(), peer, kBody);
  }
  return is_done(in.body_request);
}

std::vector<ControlMessage> Mailbox::receive() {
  outgoing_.remove_if(
      [&](Transfer& out) { return is_done(out.envelope_request) && is_done(out.body_request); });
  // A probe, because MPICH 5 on UCX missed other hosts' messages to a receive from any source. One
  // call of MPI may only bring a message in, and leave it to the next to notice.
  for (int misses = 0; misses < 2;) {
    const int peer = channel_.probe(kEnvelope);
    misses = peer < 0 ? misses + 1 : 0;
    if (peer < 0) continue;
    Transfer& in = incoming_[peer].emplace_back();
    in.envelope_request = channel_.receive(&in.envelope, sizeof(Envelope), peer, kEnvelope);
  }

  std::vector<ControlMessage> messages;
  for (auto each = incoming_.begin(); each != incoming_.end();) {
    auto& [peer, queue] = *each;
    while (!queue.empty() &&
           (has_arrived(queue.front(), peer) || has_arrived(queue.front(), peer))) {
      const auto kind = static_cast<ControlMessage::Kind>(queue.front().envelope.kind);
      const Pages& body = queue.front().body;
      messages.push_back({peer, kind, {body.begin(), body.end()}});
      open_peers_ -= kind == ControlMessage::kRelease || kind == ControlMessage::kBye;
      queue.pop_front();
    }
    each = queue.empty() ? incoming_.erase(each) : std::next(each);
  }
  return messages;
}

}  // namespace hvdtf
