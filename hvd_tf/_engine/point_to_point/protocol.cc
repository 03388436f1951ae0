#include "point_to_point/protocol.h"

#include "kernels/cpu.h"
#include "util/error.h"

namespace hvdtf {
namespace {

constexpr char kCancelled[] = "withdrawn before the other rank had asked for it";
// For one peer, before the others and the incoming packets get their turn.
constexpr int kPacketsPerTurn = 16;

void note_match(Request& request, int peer, uint64_t number) {
  request.peers = {peer};
  request.started = Clock::now();
  if (!request.receipt) return;
  request.receipt[0] = peer;
  request.receipt[1] = number;
}

}  // namespace

Protocol::Protocol(const Channel& channel, ShmLink& shm, GpuMessages& gpu, PendingRequests& pending)
    : topology_(channel.topology),
      shm_(shm),
      network_(channel),
      gpu_(gpu),
      pending_(pending),
      reader_([this](const Packet& packet) { read(packet); }) {}

Link& Protocol::link_to(int rank) {
  return topology_.host_of[rank] == topology_.host ? static_cast<Link&>(shm_) : network_;
}

Protocol::Peer& Protocol::peer(int rank) {
  auto [place, is_new] = peers_.try_emplace(rank);
  open_peers_ += is_new;
  return place->second;
}

void Protocol::post(int rank, Packet::Kind kind, uint64_t number, std::string head,
                    std::string_view tail) {
  Peer& to = peer(rank);
  if (to.has_our_goodbye) return;
  to.controls.push_back({kind, number, std::move(head), tail});
  unflushed_.insert(rank);
}

bool Protocol::flush(int rank) {
  Peer& to = peers_.at(rank);
  Link& link = link_to(rank);
  int sent = 0;
  for (; sent < kPacketsPerTurn && !to.controls.empty(); ++sent, to.controls.pop_front()) {
    const Control& next = to.controls.front();
    if (!link.send(rank, {next.kind, topology_.rank, next.number}, next.head, next.tail))
      return sent > 0;
  }
  for (; sent < kPacketsPerTurn && !to.outgoing.empty(); ++sent) {
    auto& [request, moved, staged] = to.outgoing.front();
    const Tensor& tensor = request->tensors[0];
    const size_t bytes = std::min(tensor.bytes - moved, link.most_body_bytes());
    const Packet packet{Packet::kData, topology_.rank, request->number};
    const char* start = staged ? staged.get() : tensor.input;
    if (!link.send(rank, packet, {}, {start + moved, bytes})) break;
    if ((moved += bytes) < tensor.bytes) continue;
    pending_.finish(*request);
    to.outgoing.pop_front();
  }
  if (to.controls.empty() && to.outgoing.empty()) unflushed_.erase(rank);
  return sent > 0;
}

bool Protocol::progress() {
  bool has_moved = shm_.receive(reader_);
  if (topology_.host_count() > 1) has_moved |= network_.receive(reader_);
  if (gpu_.is_downloading()) {
    for (auto& [send, bytes] : gpu_.take_downloads()) start_stream({send, 0, std::move(bytes)});
  }
  for (auto next = unflushed_.begin(); next != unflushed_.end();) has_moved |= flush(*next++);
  return has_moved;
}

bool Protocol::needs_polling() const {
  const bool awaits_packets = !pending_.empty() || (has_left_ && open_peers_ > 0);
  return !unflushed_.empty() || network_.is_transferring() || gpu_.is_downloading() ||
         (topology_.host_count() > 1 && awaits_packets);
}

void Protocol::start(Request& request) {
  if (request.cancelled()) return pending_.fail(request, HVDTF_CANCELLED, kCancelled);
  if (have_all_left(request)) return fail_for_leaving(request, request.peers.back());
  request.kind == HVDTF_SEND ? start_send(request) : start_receive(request);
}

void Protocol::start_send(Request& request) {
  const Tensor& tensor = request.tensors[0];
  std::string envelope = Envelope::encode(request, request.on_gpu ? gpu_.facts() : "");
  const bool is_small =
      !request.on_gpu && envelope.size() + tensor.bytes <= link_to(request.root).most_body_bytes();
  peer(request.root).offered[request.number] = {&request, false};
  post(request.root, Packet::kOffer, request.number, std::move(envelope),
       {tensor.input, is_small ? tensor.bytes : 0});
}

void Protocol::start_receive(Request& request) {
  if (auto offer = matcher_.take_offer_for(request)) return deliver(*offer, offer->bytes, request);
  matcher_.add(request);
  for (int rank : request.peers) {
    if (!peers_.count(rank)) post(rank, Packet::kHello);
  }
}

void Protocol::read(const Packet& packet) {
  peer(packet.source);
  if (has_left_) say_goodbye(packet.source);
  switch (packet.kind) {
    case Packet::kHello:
      return;
    case Packet::kOffer:
    case Packet::kWithdraw:
      return read_offer(packet);
    case Packet::kDelivered:
    case Packet::kAccept:
    case Packet::kPropose:
    case Packet::kRefuse:
      return read_answer(packet);
    case Packet::kLaunch:
      return read_launch(packet);
    case Packet::kData:
      return read_data(packet);
    case Packet::kGoodbye:
      return read_goodbye(packet.source);
  }
}

void Protocol::read_offer(const Packet& packet) {
  std::string_view body = packet.body();
  Matcher::Offer offer{packet.source, packet.number, Envelope::decode(body)};
  if (packet.kind == Packet::kWithdraw) {
    if (matcher_.withdraw(offer)) refuse(offer, HVDTF_CANCELLED, kCancelled);
  } else if (Request* receive = matcher_.take_receive_for(offer)) {
    deliver(offer, body, *receive);
  } else {
    offer.bytes = body;
    matcher_.add(std::move(offer));
  }
}

void Protocol::deliver(const Matcher::Offer& offer, std::string_view bytes, Request& receive) {
  auto fail_both = [&](hvdtf_status status, const std::string& reason) {
    refuse(offer, status, reason);
    pending_.fail(receive, status, reason);
  };
  const Envelope& envelope = offer.envelope;
  note_match(receive, offer.source, offer.number);
  if (auto reason = envelope.disagreement(receive, offer.source, topology_.rank))
    return fail_both(HVDTF_MISMATCH, *reason);

  Tensor& tensor = receive.tensors[0];
  tensor.bytes = envelope.bytes;
  if (!tensor.output && !receive.calls_python) {
    const int64_t rows = envelope.shape.empty() ? 0 : envelope.shape[0];
    tensor.output = receive.allocate_output(0, rows, 0, tensor.bytes);
    if (receive.on_gpu) gpu_.mark_allocation(receive);
  }
  if (!tensor.output && tensor.bytes > 0) {
    return fail_both(HVDTF_EXHAUSTED,
                     text("rank ", topology_.rank, " has no memory for ", tensor.bytes, " bytes"));
  }
  Peer& from = peer(offer.source);
  if (receive.on_gpu && !envelope.gpu_facts.empty() && tensor.bytes > 0 &&
      gpu_.can_use_nccl(offer.source, envelope.gpu_facts)) {
    auto& transfer = from.proposed[offer.number] = gpu_.propose(receive, offer.number);
    return post_terms(Packet::kPropose, offer.number, transfer);
  }
  Stream stream{&receive};
  if (receive.on_gpu && tensor.bytes > 0) stream.staged = GpuMessages::Staged::of(receive).bytes;
  if (bytes.size() < tensor.bytes) {
    from.incoming[offer.number] = std::move(stream);
    return post(offer.source, Packet::kAccept, offer.number);
  }
  post(offer.source, Packet::kDelivered, offer.number);
  fill(stream, bytes);
}

bool Protocol::fill(Stream& stream, std::string_view bytes) {
  auto& [request, moved, staged] = stream;
  const Tensor& tensor = request->tensors[0];
  char* start = staged ? staged.get() : tensor.output;
  if (!bytes.empty()) write_out(bytes.data(), start + moved, bytes.size(), tensor.bytes);
  if ((moved += bytes.size()) < tensor.bytes) return false;
  staged ? gpu_.upload({request, std::move(staged)}) : pending_.finish(*request);
  return true;
}

void Protocol::post_terms(Packet::Kind kind, uint64_t number,
                          const GpuMessages::Transfer& transfer) {
  std::string terms;
  append_bytes(terms, transfer.terms);
  post(transfer.request->peers[0], kind, number, std::move(terms));
}

void Protocol::refuse(const Matcher::Offer& offer, hvdtf_status status, const std::string& reason) {
  post(offer.source, Packet::kRefuse, offer.number,
       static_cast<char>(status) + printable(reason, kMaxKeyBytes));
}

void Protocol::read_answer(const Packet& packet) {
  Peer& from = peer(packet.source);
  Request& send = *from.offered.at(packet.number).request;
  const bool wants_bytes = packet.kind == Packet::kAccept || packet.kind == Packet::kPropose;
  if (wants_bytes && from.has_our_goodbye) return;  // its goodbye will fail it
  from.offered.erase(packet.number);
  note_match(send, packet.source, packet.number);
  if (packet.kind == Packet::kDelivered) return pending_.finish(send);
  std::string_view body = packet.body();
  if (packet.kind == Packet::kRefuse) {
    return pending_.fail(send, static_cast<hvdtf_status>(body[0]), std::string(body.substr(1)));
  }
  if (packet.kind == Packet::kAccept)
    return send.on_gpu ? gpu_.download(send) : start_stream({&send});
  GpuMessages::Transfer transfer = gpu_.propose(send, packet.number);
  post_terms(Packet::kLaunch, packet.number, transfer);
  gpu_.launch(std::move(transfer), take<GpuMessages::Terms>(body));
}

void Protocol::start_stream(Stream stream) {
  const int rank = stream.request->root;
  Peer& to = peer(rank);
  if (to.has_our_goodbye)
    return fail_for_leaving(*stream.request, has_left_ ? topology_.rank : rank);
  to.outgoing.push_back(std::move(stream));
  unflushed_.insert(rank);
}

void Protocol::read_launch(const Packet& packet) {
  auto& proposed = peer(packet.source).proposed;
  std::string_view body = packet.body();
  gpu_.launch(std::move(proposed.at(packet.number)), take<GpuMessages::Terms>(body));
  proposed.erase(packet.number);
}

void Protocol::read_data(const Packet& packet) {
  auto& streams = peer(packet.source).incoming;
  if (fill(streams.at(packet.number), packet.body())) streams.erase(packet.number);
}

void Protocol::withdraw(int removed_set) {
  auto is_unwanted = [&](const Request& r) { return r.cancelled() || r.set == removed_set; };
  for (Request* receive : matcher_.take_receives(is_unwanted)) {
    pending_.fail(*receive, HVDTF_CANCELLED, kCancelled);
  }
  for (auto& [rank, to] : peers_) {
    for (auto& [number, offered] : to.offered) {
      if (offered.is_withdrawing || !is_unwanted(*offered.request)) continue;
      offered.is_withdrawing = true;
      post(rank, Packet::kWithdraw, number, Envelope::encode(*offered.request));
    }
  }
}

void Protocol::leave() {
  if (std::exchange(has_left_, true)) return;
  for (Request* receive : matcher_.take_receives([](const Request&) { return true; })) {
    fail_for_leaving(*receive, topology_.rank);
  }
  for (auto& [rank, to] : peers_) say_goodbye(rank);
}

void Protocol::say_goodbye(int rank) {
  Peer& to = peer(rank);
  post(rank, Packet::kGoodbye);
  to.has_our_goodbye = true;
  for (Stream& stream : std::exchange(to.outgoing, {})) {
    fail_for_leaving(*stream.request, has_left_ ? topology_.rank : rank);
  }
}

void Protocol::read_goodbye(int rank) {
  Peer& from = peer(rank);
  from.has_left = true;
  --open_peers_;
  // Offers that have yet to go point into the tensors of sends that now fail.
  auto is_moot = [](const Control& control) { return control.kind == Packet::kOffer; };
  from.controls.erase(std::remove_if(from.controls.begin(), from.controls.end(), is_moot),
                      from.controls.end());
  say_goodbye(rank);
  matcher_.drop_offers_from(rank);
  gpu_.disconnect(rank);

  auto failed = matcher_.take_receives([&](const Request& r) { return have_all_left(r); });
  for (auto& [number, stream] : std::exchange(from.incoming, {})) failed.push_back(stream.request);
  for (auto& [number, offered] : std::exchange(from.offered, {})) failed.push_back(offered.request);
  for (auto& [number, transfer] : std::exchange(from.proposed, {}))
    failed.push_back(transfer.request);
  for (Request* request : failed) fail_for_leaving(*request, has_left_ ? topology_.rank : rank);
}

bool Protocol::have_all_left(const Request& request) const {
  return std::all_of(request.peers.begin(), request.peers.end(),
                     [&](int rank) { return peers_.count(rank) && peers_.at(rank).has_left; });
}

void Protocol::fail_for_leaving(Request& request, int rank) {
  pending_.fail(request, HVDTF_ENDED,
                topology_.describe(rank) + " has finished or called shutdown().");
}

}  // namespace hvdtf
