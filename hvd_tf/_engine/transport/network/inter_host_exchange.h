#pragma once

#include <functional>
#include <vector>

#include "carrier/transfers.h"
#include "util/range.h"

namespace hvdtf {

// The way that one range of a chunk takes: from its source to its owner, and on to the others.
struct Route {
  static constexpr int kEveryHost = -1;

  Range range;
  int source;           // every host, for a range that is reduced
  int owner;            // every host, to send everything in the first hop
  bool is_distributed;  // whether the owner sends it on, to each host that lacks it
};

// One chunk's two hops across the network, as seen by the rank that carries it for its host.
class InterHostExchange {
 public:
  // Reduces a range, given where each host's partial result of it starts.
  using Reduce = std::function<void(Range, const std::vector<const char*>&)>;

  explicit InterHostExchange(const Channel& channel)
      : topology_(channel.topology), transfers_(channel) {}

  // On each host, the chunk is carried by the local rank `lane`, modulo the host's size.
  void start_first_hop(char* chunk, size_t lane, const std::vector<Route>& routes);
  // Call it once the first hop is done.
  void start_second_hop(const Reduce& reduce);
  bool is_hop_done() { return transfers_.done(); }
  void cancel() { transfers_.cancel(); }

 private:
  int carrier(int host) const {
    return topology_.hosts[host][lane_ % topology_.hosts[host].size()];
  }
  bool owns(const Route& route) const {
    return route.owner == topology_.host || route.owner == Route::kEveryHost;
  }
  // Each host starts with another peer, so that no host gets everyone's first message.
  template <class Visit>
  void for_other_hosts(Visit visit) const {
    for (int i = 1; i < topology_.host_count(); ++i)
      visit((topology_.host + i) % topology_.host_count());
  }

  const Topology& topology_;
  Transfers transfers_;
  char* chunk_ = nullptr;
  size_t lane_ = 0;
  std::vector<Route> routes_;
  // The other hosts' partial results of the one range that this host reduces.
  std::vector<char> received_;
  std::vector<const char*> partials_;
};

}  // namespace hvdtf
