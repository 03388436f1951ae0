#include "transport/mpi/remote_alltoall.h"

#include <cstring>

#include "transport/shm/chunk_buffers.h"
#include "util/range.h"

namespace hvdtf {
namespace {
// In each direction.
constexpr size_t kMostInFlight = ChunkBuffers::kWindowBytes / 2 / Transfers::kMessageBytes;
}  // namespace

void RemoteAlltoall::start(const Alltoall& alltoall) {
  const Topology& topology = channel_.topology;
  alltoall_ = &alltoall;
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
}

template <class Post, class Complete>
bool RemoteAlltoall::advance(Direction& direction, Post post, Complete complete) {
  auto& [cursors, in_flight] = direction;
  for (; !in_flight.empty() && in_flight.front()->transfer.done(); in_flight.pop_front()) {
    complete(*in_flight.front());
    free_.push_back(in_flight.front());
  }
  for (; !cursors.empty() && in_flight.size() < kMostInFlight; cursors.pop_front()) {
    if (free_.empty()) free_.push_back(&messages_.emplace_back(Message{Transfers(channel_), {}}));
    Message& message = *in_flight.emplace_back(free_.back());
    free_.pop_back();
    const auto [peer, at, total] = cursors.front();
    message.buffer.resize(piece_size(total, at, Transfers::kMessageBytes));
    post(message, peer, at);
    if (const size_t next = at + message.buffer.size(); next < total)
      cursors.push_back({peer, next, total});
  }
  return in_flight.empty();
}

bool RemoteAlltoall::make_progress() {
  const bool has_received = advance(
      receives_,
      [&](Message& message, int peer, size_t at) {
        char* to = alltoall_->blocks[peer].to;
        message.to = to ? to + at : nullptr;
        message.transfer.receive(message.buffer.data(), message.buffer.size(), peer,
                                 Transfers::kAlltoall);
      },
      [](const Message& message) {
        if (message.to) std::memcpy(message.to, message.buffer.data(), message.buffer.size());
      });
  const bool has_sent = advance(
      sends_,
      [&](Message& message, int peer, size_t at) {
        std::memcpy(message.buffer.data(), alltoall_->blocks[peer].from + at,
                    message.buffer.size());
        message.transfer.send(message.buffer.data(), message.buffer.size(), peer,
                              Transfers::kAlltoall);
      },
      [](const Message&) {});
  return has_received && has_sent;
}

void RemoteAlltoall::cancel() {
  for (Message& message : messages_) message.transfer.cancel();
}

}  // namespace hvdtf
