#pragma once

#include <deque>
#include <memory>

#include "transport/chunker.h"
#include "transport/network/inter_host_exchange.h"
#include "transport/network/window.h"
#include "transport/shm/segment.h"

namespace hvdtf {

// Moves chunks through a host's result buffers and across the network.
//
//   publish -> fill -> hops up, each with a reduce -> hops down -> collect
//   `- one step each, -'  `-- as many steps as the network takes, -'
//    by all local ranks     by the one local rank that carries the chunk
//
// A new chunk enters in every step while the window has room, and chunks leave as they return. A
// host's ranks follow their leader's window. Different hosts need not agree on it.
class NetworkPipeline {
 public:
  struct Stages {
    std::function<void(const Chunk&)> publish;  // optional
    std::function<void(const Chunk&, char* result)> fill;
    std::function<void(const Chunk&, std::vector<Route>&)> route;
    // Only for routes that reduce. See InterHostExchange::Reduce.
    std::function<void(const Chunk&, Range, int level, const std::vector<const char*>&,
                       char* result)>
        reduce;
    std::function<void(const Chunk&, const char* result)> collect;
  };

  // on_drain() is called again and again once an operation's last chunk has been sent off.
  NetworkPipeline(const Channel& channel, const Grid& grid, size_t smallest_section,
                  SharedSegment& segment, std::function<void()> on_drain);

  void run(const std::vector<Chunker::Span>& spans, const Stages& stages, Window& window);
  void cancel();

 private:
  // A result buffer, and the chunk that is in it.
  struct Buffer {
    size_t index;
    char* data;
    InterHostExchange exchange;
    Chunk chunk = {};
    size_t lane = 0;
    uint64_t entered_in = 0;  // steps
    uint64_t usable_from = 0;
  };

  bool has_room(size_t window_bytes) const;
  Buffer* take_buffer();
  bool carries(const Buffer& buffer) const;
  bool has_returned(const Buffer& buffer, uint64_t by_step) const;
  void start(Buffer& buffer, const Stages& stages);
  void make_progress(const Stages& stages);

  const Topology& topology_;
  const size_t smallest_section_;
  SharedSegment& segment_;
  const std::function<void()> on_drain_;
  bool is_draining_ = false;
  RecurringPoll chunk_poll_;
  std::deque<Buffer> buffers_;
  // These two are the same on all of the host's ranks.
  std::vector<Buffer*> free_;  // the last is the likeliest to be in the cache
  std::deque<Buffer*> in_flight_;
  // By hop, the chunks that this rank carries, oldest first. None overtakes another, since that is
  // the order that messages match in.
  std::vector<std::deque<Buffer*>> in_hop_;
  size_t carried_ = 0;  // in all hops
  std::vector<Route> routes_;
};

}  // namespace hvdtf
