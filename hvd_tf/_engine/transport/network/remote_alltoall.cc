#include "transport/network/remote_alltoall.h"

#include <cstring>

#include "transport/shm/chunk_buffers.h"
#include "util/range.h"

namespace hvdtf {
namespace {
// In each direction.
constexpr size_t kMostInFlight = ChunkBuffers::kWindowBytes / 2 / Transfers::kMessageBytes;
}  // namespace

void RemoteAlltoall::start(const Alltoall& alltoall, Window& window) {
  const Topology& topology = channel_.topology;
  alltoall_ = &alltoall;
  window_ = &window;
  window.restart();
  auto add = [&](Direction& direction, int peer, size_t bytes) {
    if (bytes > 0 && topology.host_of[peer] != topology.host)
      direction.cursors.push_back({peer, 0, bytes});
  };
  for (int distance = 1; distance < topology.size; ++distance) {
    const int to = (topology.rank + distance) % topology.size;
    const int from = (topology.rank + topology.size - distance) % topology.size;
    add(sends_, to, alltoall.blocks[to].sent);
    add(receives_, from, alltoall.blocks[from].received);
  }
  receivers_ = sends_.cursors.size();
}

template <class Post, class Complete>
bool RemoteAlltoall::advance(Direction& direction, size_t until, Post post, Complete complete) {
  auto& [cursors, in_flight] = direction;
  for (; !in_flight.empty() && in_flight.front()->transfer.done(); in_flight.pop_front()) {
    complete(*in_flight.front());
    free_.push_back(in_flight.front());
  }
  for (; !cursors.empty() && cursors.front().at <= until && in_flight.size() < kMostInFlight;
       cursors.pop_front()) {
    if (free_.empty()) free_.push_back(&messages_.emplace_back(Message{Transfers(channel_), {}}));
    Message& message = *in_flight.emplace_back(free_.back());
    free_.pop_back();
    const auto [peer, at, total] = cursors.front();
    message.buffer.reserve(Transfers::kMessageBytes);
    message.buffer.resize(piece_size(total, at, Transfers::kMessageBytes));
    message.peer = peer;
    message.at = at;
    post(message);
    if (const size_t next = at + message.buffer.size(); next < total)
      cursors.push_back({peer, next, total});
  }
  return in_flight.empty() && cursors.empty();
}

bool RemoteAlltoall::make_progress() {
  constexpr auto kTag = Transfers::kAlltoall;
  const bool has_received = advance(
      receives_, SIZE_MAX,
      [&](Message& m) { m.transfer.receive(m.buffer.data(), m.buffer.size(), m.peer, kTag); },
      [&](const Message& m) {
        if (char* to = alltoall_->blocks[m.peer].to)
          std::memcpy(to + m.at, m.buffer.data(), m.buffer.size());
        window_->note_arrival(m.buffer.size());
      });
  // A send completes as soon as a socket takes it, so only the receives can pace the sends.
  const size_t until = has_received ? SIZE_MAX
                                    : receives_.in_flight.front()->at +
                                          window_->bytes() / std::max<size_t>(receivers_, 1);
  const bool has_sent = advance(
      sends_, until,
      [&](Message& m) {
        std::memcpy(m.buffer.data(), alltoall_->blocks[m.peer].from + m.at, m.buffer.size());
        m.transfer.send(m.buffer.data(), m.buffer.size(), m.peer, kTag);
      },
      [](const Message&) {});
  return has_received && has_sent;
}

void RemoteAlltoall::cancel() {
  for (Message& message : messages_) message.transfer.cancel();
}

}  // namespace hvdtf
