#include "watch/mailbox.h"

#include <set>

namespace hvdtf {
namespace {
enum Tag { kEnvelope, kBody };
}

Mailbox::Mailbox(const Channel& channel)
    : channel_(channel),
      correspondents_(channel.topology.rank == 0 ? channel.topology.size - 1 : 1) {
  listen();
  channel.topology.rank == 0 ? send_to_others(Letter::kHello) : send(0, Letter::kHello);
}

void Mailbox::listen() {
  if (correspondents_ == 0) return;
  listening_ = channel_.mpi.receive(&next_, sizeof next_, channel_.mpi.handles.any_source,
                                    kEnvelope, channel_.comm);
}

void Mailbox::send(int rank, Letter::Kind kind, std::string body) {
  Transfer& out = outgoing_.emplace_back();
  out.envelope = {channel_.topology.rank, kind, body.size()};
  out.body = std::move(body);
  const Mpi& mpi = channel_.mpi;
  out.envelope_request = mpi.send(&out.envelope, sizeof(Envelope), rank, kEnvelope, channel_.comm);
  if (out.body.empty()) return;
  out.body_request = mpi.send(out.body.data(), out.body.size(), rank, kBody, channel_.comm);
}

void Mailbox::send_to_others(Letter::Kind kind, const std::string& body) {
  for (int rank = 1; rank < channel_.topology.size; ++rank) send(rank, kind, body);
}

bool Mailbox::is_done(Transfer& transfer) const {
  for (auto* request : {&transfer.envelope_request, &transfer.body_request}) {
    if (*request && channel_.mpi.test(**request)) request->reset();
  }
  return !transfer.envelope_request && !transfer.body_request;
}

std::optional<Letter> Mailbox::receive() {
  outgoing_.remove_if([&](Transfer& out) { return is_done(out); });
  while (correspondents_ > 0 && channel_.mpi.test(listening_)) {
    Transfer& in = incoming_.emplace_back();
    in.envelope = next_;
    in.body.resize(next_.bytes);
    if (next_.bytes > 0) {
      in.body_request =
          channel_.mpi.receive(in.body.data(), next_.bytes, next_.source, kBody, channel_.comm);
    }
    if (next_.kind == Letter::kRelease || next_.kind == Letter::kBye) --correspondents_;
    listen();
  }
  // A sender that froze halfway must hold up its own later letters only.
  std::set<int> held_up;
  for (auto in = incoming_.begin(); in != incoming_.end(); ++in) {
    if (held_up.count(in->envelope.source) || !is_done(*in)) {
      held_up.insert(in->envelope.source);
      continue;
    }
    Letter letter{in->envelope.source, in->envelope.kind, std::move(in->body)};
    incoming_.erase(in);
    return letter;
  }
  return std::nullopt;
}

}  // namespace hvdtf
