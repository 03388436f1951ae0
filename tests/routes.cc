// Runs the engine's routes for more hosts than one machine can start, all in one thread.

#include <cstring>
#include <deque>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "transport/network/inter_host_exchange.h"
#include "transport/network/router.h"
#include "util/error.h"

namespace {

using namespace hvdtf;

constexpr size_t kChunkBytes = 4 * Transfers::kMessageBytes;
enum Kind { kAllreduce, kReducescatter, kBroadcast, kAllgather };

struct Traffic {
  std::set<int> peers;
  uint64_t messages = 0, bytes = 0;
};

// As on an RDMA fabric, a send finishes only once its receive has been posted.
class Fabric final : public Carrier {
 public:
  // Without delivery, every transfer is done at once, so hosts can be counted one at a time.
  Fabric(int hosts, bool delivers) : sent(hosts), delivers_(delivers) {}

  Handle send(const Channel& channel, const void* data, size_t bytes, int rank, int tag) override {
    Traffic& traffic = sent[channel.topology.rank];
    traffic.peers.insert(rank);
    ++traffic.messages;
    traffic.bytes += bytes;
    return post({channel.topology.rank, rank, tag}, {const_cast<void*>(data), bytes, true});
  }
  Handle receive(const Channel& channel, void* data, size_t bytes, int rank, int tag) override {
    return post({rank, channel.topology.rank, tag}, {data, bytes, false});
  }
  bool test(Handle& request) override { return !waiting_.count(request); }
  int probe(const Channel&, int) override { return -1; }
  void cancel(Handle&) override {}

  std::vector<Traffic> sent;

 private:
  struct End {
    void* data;
    size_t bytes;
    bool is_send;
    Handle handle = 0;
  };

  Handle post(std::tuple<int, int, int> path, End end) {
    if (!delivers_) return 0;
    std::deque<End>& queue = queues_[path];
    if (queue.empty() || queue.front().is_send == end.is_send) {
      waiting_.insert(end.handle = ++handles_);
      return queue.emplace_back(end).handle;
    }
    const End other = queue.front();
    queue.pop_front();
    ensure(end.bytes == other.bytes, "both ends give one size");
    std::memcpy((end.is_send ? other : end).data, (end.is_send ? end : other).data, end.bytes);
    waiting_.erase(other.handle);
    return 0;
  }

  const bool delivers_;
  std::map<std::tuple<int, int, int>, std::deque<End>> queues_;
  std::set<Handle> waiting_;
  Handle handles_ = 0;
};

Topology topology_of(int host, int hosts) {
  std::vector<int32_t> ranks(hosts);
  for (int rank = 0; rank < hosts; ++rank) ranks[rank] = rank;
  std::vector<const char*> names(hosts, "");
  hvdtf_set set{};
  set.size = hosts;
  set.rank = host;
  set.largest_host = 1;
  set.job_ranks = set.leaders = ranks.data();
  set.hostnames = names.data();
  return Topology(set);
}

// The routes of each chunk of one collective. A broadcast's root is the last host of the first row.
std::vector<std::vector<Route>> routes_of(Kind kind, size_t bytes, int hosts, const Grid& grid) {
  const Topology topology = topology_of(0, hosts);
  Router router(topology, grid);
  Broadcasts parts;
  if (kind == kAllreduce) parts.push_back({Reduction::kEveryRank, nullptr, nullptr, bytes});
  if (kind == kBroadcast) parts.push_back({grid.sibling_count(0, 0) - 1, nullptr, nullptr, bytes});
  for (int host = 0; host < hosts && (kind == kReducescatter || kind == kAllgather); ++host)
    parts.push_back({host, nullptr, nullptr, bytes / hosts});
  const bool forwards = kind >= kBroadcast && router.should_forward(parts);
  Chunker chunker(topology, kChunkBytes, spans_of(parts), router.smallest_section());
  std::vector<std::vector<Route>> all;
  for (Chunk chunk; chunker.cut(chunk);) {
    std::vector<Route>& routes = all.emplace_back();
    if (kind == kAllreduce) router.route_allreduce(chunk, bytes, routes);
    if (kind == kReducescatter) router.route_reducescatter(chunk, routes);
    if (kind >= kBroadcast) router.route_broadcast(chunk, bytes, forwards, routes);
  }
  return all;
}

// Reducing adds up `sum`, and makes `order` depend on the order of the sources.
struct Element {
  uint64_t sum, order;
};

Element input(int host, size_t index) { return {(host + 1) * (index + 1), uint64_t(host)}; }

struct Host {
  Host(int host, int hosts, Fabric& fabric, const Grid& grid)
      : topology(topology_of(host, hosts)), exchange({fabric, topology, 0}, grid) {}

  void reduce(Range range, const std::vector<const char*>& partials) {
    for (size_t i = 0; i < range.size() / sizeof(Element); ++i) {
      Element total{0, 0};
      for (const char* partial : partials) {
        const Element& each = reinterpret_cast<const Element*>(partial)[i];
        total = {total.sum + each.sum, (total.order ^ each.order) * 0x9e3779b97f4a7c15 + 1};
      }
      chunk[range.begin / sizeof(Element) + i] = total;
    }
  }

  const Topology topology;
  InterHostExchange exchange;
  std::vector<Element> chunk;
  int hops_left = 0;
};

void move_chunk(std::deque<Host>& hosts, const Grid& grid, const std::vector<Route>& routes) {
  for (Host& host : hosts) {
    host.chunk.resize(routes.back().range.end / sizeof(Element));
    for (size_t i = 0; i < host.chunk.size(); ++i) host.chunk[i] = input(host.topology.host, i);
    host.exchange.start(reinterpret_cast<char*>(host.chunk.data()), 0, routes);
    host.hops_left = 2 * grid.levels();
  }
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    for (Host& host : hosts) {
      for (; host.hops_left > 0 && host.exchange.is_hop_done(); --host.hops_left, has_moved = true)
        host.exchange.advance([&](Range range, int, auto& parts) { host.reduce(range, parts); });
    }
  }
  for (Host& host : hosts) ensure(host.hops_left == 0, "every host finishes");
}

void check_chunk(const std::deque<Host>& hosts, const std::vector<Route>& routes, uint64_t& order) {
  const uint64_t factor = hosts.size() * (hosts.size() + 1) / 2;
  for (const Route& route : routes) {
    for (const Host& host : hosts) {
      if (route.destination != Route::kEveryHost && route.destination != host.topology.host)
        continue;
      for (size_t i = route.range.begin / sizeof(Element); i < route.range.end / sizeof(Element);
           ++i) {
        if (route.source == Route::kEveryHost && !order) order = host.chunk[i].order;
        const Element right = route.source == Route::kEveryHost ? Element{factor * (i + 1), order}
                                                                : input(route.source, i);
        ensure(host.chunk[i].sum == right.sum, "the value is right");
        ensure(host.chunk[i].order == right.order, "the order of summing is always the same");
      }
    }
  }
}

}  // namespace

// Checks each collective at each size, which must be whole Elements for each host. Returns what is
// wrong, or null.
extern "C" const char* check(int count, const size_t* sizes, int size_count) try {
  const Grid grid(count);
  Fabric fabric(count, true);
  std::deque<Host> hosts;
  for (int host = 0; host < count; ++host) hosts.emplace_back(host, count, fabric, grid);
  uint64_t order = 0;
  for (int i = 0; i < size_count; ++i) {
    for (Kind kind : {kAllreduce, kReducescatter, kBroadcast, kAllgather}) {
      for (const std::vector<Route>& routes : routes_of(kind, sizes[i], count, grid)) {
        move_chunk(hosts, grid, routes);
        check_chunk(hosts, routes, order);
      }
    }
  }
  return nullptr;
} catch (const std::exception& error) {
  return strdup(error.what());
}

// The most peers, messages and bytes that a host sends to, among every `stride`th host.
extern "C" void count_traffic(int count, Kind kind, size_t bytes, int stride, uint64_t most[3]) {
  const Grid grid(count);
  Fabric fabric(count, false);
  const auto chunks = routes_of(kind, bytes, count, grid);
  std::vector<char> chunk(kChunkBytes);
  for (int number = 0; number < count; number += stride) {
    Host host(number, count, fabric, grid);
    for (const std::vector<Route>& routes : chunks) {
      host.exchange.start(chunk.data(), 0, routes);
      for (int hop = 0; hop < 2 * grid.levels(); ++hop) host.exchange.advance([](auto&&...) {});
    }
    const Traffic& sent = fabric.sent[number];
    most[0] = std::max<uint64_t>(most[0], sent.peers.size());
    most[1] = std::max(most[1], sent.messages);
    most[2] = std::max(most[2], sent.bytes);
  }
}
