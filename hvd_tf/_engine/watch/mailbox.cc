#include "watch/mailbox.h"

#include <algorithm>

namespace hvdtf {
namespace {
enum Tag { kEnvelope, kBody };
}

Mailbox::Mailbox(const Channel& channel) : channel_(channel) {
  const bool is_hub = channel.topology.rank == 0;
  for (int peer = is_hub; peer < (is_hub ? channel.topology.size : 1); ++peer) {
    incoming_.emplace_back().peer = peer;
    listen(incoming_.back());
    send(peer, Letter::kHello);
  }
}

void Mailbox::listen(Transfer& in) const {
  in.body.clear();
  in.envelope_request =
      channel_.mpi.receive(&in.envelope, sizeof(Envelope), in.peer, kEnvelope, channel_.comm);
}

void Mailbox::send(int rank, Letter::Kind kind, std::string body) {
  Transfer& out = outgoing_.emplace_back();
  out.envelope = {static_cast<uint64_t>(kind), body.size()};
  out.body = std::move(body);
  const Mpi& mpi = channel_.mpi;
  out.envelope_request = mpi.send(&out.envelope, sizeof(Envelope), rank, kEnvelope, channel_.comm);
  if (out.body.empty()) return;
  out.body_request = mpi.send(out.body.data(), out.body.size(), rank, kBody, channel_.comm);
}

void Mailbox::send_to_others(Letter::Kind kind, const std::string& body) {
  for (int rank = 1; rank < channel_.topology.size; ++rank) send(rank, kind, body);
}

bool Mailbox::is_done(std::optional<Mpi::Handle>& request) const {
  if (request && channel_.mpi.test(*request)) request.reset();
  return !request;
}

bool Mailbox::has_arrived(Transfer& in) const {
  if (!is_done(in.envelope_request)) return false;
  if (in.body.size() < in.envelope.bytes) {
    in.body.resize(in.envelope.bytes);
    in.body_request =
        channel_.mpi.receive(in.body.data(), in.body.size(), in.peer, kBody, channel_.comm);
  }
  return is_done(in.body_request);
}

std::vector<Letter> Mailbox::receive() {
  outgoing_.remove_if(
      [&](Transfer& out) { return is_done(out.envelope_request) && is_done(out.body_request); });
  std::vector<Letter> letters;
  incoming_.remove_if([&](Transfer& in) {
    // One look may only bring a message in, and leave it to the next to notice.
    while (has_arrived(in) || has_arrived(in)) {
      auto kind = static_cast<Letter::Kind>(in.envelope.kind);
      letters.push_back({in.peer, kind, std::move(in.body)});
      if (kind == Letter::kRelease || kind == Letter::kBye) return true;
      listen(in);
    }
    return false;
  });
  return letters;
}

bool Mailbox::is_transferring() const {
  return !outgoing_.empty() ||
         std::any_of(incoming_.begin(), incoming_.end(),
                     [](const Transfer& in) { return in.body_request.has_value(); });
}

}  // namespace hvdtf
