#pragma once

#include <deque>

#include "carrier/pages.h"
#include "carrier/transfers.h"
#include "transport/network/window.h"
#include "transport/transport.h"

namespace hvdtf {

// Moves the blocks between ranks of different hosts. Every rank sends its own, since passing them
// through one rank would not make them fewer bytes.
//
// All ranks go through the messages in one order, by place in the block and then by the distance
// to the peer. So the oldest message in flight is always posted at both of its ends.
class RemoteAlltoall {
 public:
  explicit RemoteAlltoall(const Channel& channel) : channel_(channel) {}

  // The arguments must last until make_progress() has returned true.
  void start(const Alltoall& alltoall, Window& window);
  bool make_progress();
  void cancel();

 private:
  struct Message {
    Transfers transfer;
    Pages buffer;
    int peer = 0;
    size_t at = 0;  // in the block
  };
  // What is left to send, or to receive.
  struct Direction {
    struct Cursor {
      int peer;
      size_t at;
      size_t total;
    };

    std::deque<Cursor> cursors;  // the peers take turns
    std::deque<Message*> in_flight;
  };

  template <class Post, class Complete>
  bool advance(Direction& direction, size_t until, Post post, Complete complete);

  const Channel channel_;
  const Alltoall* alltoall_ = nullptr;
  Window* window_ = nullptr;
  size_t receivers_ = 0;
  Direction sends_, receives_;
  std::deque<Message> messages_;
  std::vector<Message*> free_;
};

}  // namespace hvdtf
