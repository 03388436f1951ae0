#include "transport/network/network_transport.h"

#include <cstring>
#include <tuple>

#include "transport/shm/local_alltoall.h"
#include "transport/shm/local_broadcast.h"
#include "transport/shm/local_reduction.h"

namespace hvdtf {
namespace {
// A chunk for each step that it spends on its own host.
constexpr size_t kLeastWindowBytes = 3 * (256 << 10);
}  // namespace

NetworkTransport::NetworkTransport(const Channel& channel, SharedSegment& segment,
                                   std::function<void()> on_drain)
    : topology_(channel.topology),
      segment_(segment),
      pings_(channel),
      scratch_(segment.buffers.chunk_bytes),
      grid_(channel.topology.host_count()),
      router_(channel.topology, grid_),
      pipeline_(channel, grid_, router_.smallest_section(), segment, std::move(on_drain)),
      remote_alltoall_(channel) {}

// Each leader pings the next host while it answers the one before.
Duration NetworkTransport::measure_round_trip() {
  const int hosts = topology_.host_count();
  const int next = topology_.hosts[(topology_.host + 1) % hosts][0];
  const int previous = topology_.hosts[(topology_.host + hosts - 1) % hosts][0];
  Duration shortest = Duration::max();
  for (int attempt = 0; attempt < 4; ++attempt) {
    const auto start = Clock::now();
    for (auto [to, from, tag] : {std::tuple(next, previous, Transfers::kToOwner),
                                 std::tuple(previous, next, Transfers::kFromOwner)}) {
      pings_.receive(&ping_bytes_[0], 1, from, tag);
      pings_.send(&ping_bytes_[1], 1, to, tag);
      poll_until([&] { return pings_.done() || (segment_.fault().check(), false); });
    }
    shortest = std::min(shortest, Clock::now() - start);
  }
  return shortest;
}

Window& NetworkTransport::window() {
  if (window_) return *window_;
  char* shared = segment_.buffers.slot(0, segment_.barrier.step());
  Duration round_trip;
  if (topology_.is_leader()) {
    round_trip = measure_round_trip();
    std::memcpy(shared, &round_trip, sizeof round_trip);
  }
  segment_.barrier.wait();
  std::memcpy(&round_trip, shared, sizeof round_trip);
  // A chunk takes a round trip at each level, in which a delegate serves its siblings in turn,
  // on the way up and on the way down. Twice that covers a sibling that is a turn behind.
  const size_t least_bytes = kLeastWindowBytes + 4 * grid_.levels() * router_.rotation_bytes();
  return window_.emplace(least_bytes, grid_.levels() * round_trip);
}

NetworkPipeline::Stages NetworkTransport::reduction_stages(LocalReduction& local,
                                                           const JoinedRanks& joined) {
  ranks_before_.assign(1, 0);
  for (const std::vector<int>& ranks : topology_.hosts) {
    const bool has_joined =
        std::all_of(ranks.begin(), ranks.end(), [&](int rank) { return joined.contains(rank); });
    ranks_before_.push_back(ranks_before_.back() + (has_joined ? 0 : ranks.size()));
  }
  NetworkPipeline::Stages stages;
  stages.publish = [&](const Chunk& chunk) { local.publish(chunk, local.own_slice(chunk)); };
  stages.fill = [&](const Chunk& chunk, char* result) {
    local.reduce_partially(chunk, local.own_slice(chunk), result);
  };
  stages.reduce = [&](const Chunk& chunk, Range range, int level,
                      const std::vector<const char*>& partials, char* result) {
    contributions_.clear();
    contribution_sizes_.clear();
    for (size_t digit = 0; digit < partials.size(); ++digit) {
      const Grid::Block block = grid_.block(grid_.sibling(topology_.host, level, digit), level);
      const int ranks = ranks_before_[block.end] - ranks_before_[block.begin];
      if (ranks == 0) continue;  // what it has sent means nothing
      contributions_.push_back(partials[digit]);
      contribution_sizes_.push_back(ranks);
    }
    if (contributions_.empty()) return;
    const bool is_final = level + 1 == grid_.levels();
    local.reduce_hosts(chunk, range, contributions_, contribution_sizes_, is_final, result);
  };
  stages.collect = [&](const Chunk& chunk, const char* result) {
    local.collect(chunk, chunk.all(), result);
  };
  return stages;
}

void NetworkTransport::allreduce(const Reductions& reductions, const JoinedRanks& joined,
                                 const Progress& progress) {
  LocalReduction local(topology_, segment_, scratch_.data(), reductions, joined);
  NetworkPipeline::Stages stages = reduction_stages(local, joined);
  stages.route = [&](const Chunk& chunk, std::vector<Route>& routes) {
    router_.route_allreduce(chunk, local.wire_bytes(), routes);
  };
  stages.collect = [&, collect = stages.collect](const Chunk& chunk, const char* result) {
    collect(chunk, result);
    progress(local.completed_by(chunk));
  };
  pipeline_.run(spans_of(reductions), stages, window());
  progress(reductions.size());
}

void NetworkTransport::reducescatter(const Reductions& reductions) {
  LocalReduction local(topology_, segment_, scratch_.data(), reductions, {});
  NetworkPipeline::Stages stages = reduction_stages(local, {});
  stages.route = [&](const Chunk& chunk, std::vector<Route>& routes) {
    router_.route_reducescatter(chunk, routes);
  };
  pipeline_.run(spans_of(reductions), stages, window());
}

void NetworkTransport::broadcast(const Broadcasts& broadcasts) {
  const LocalBroadcast local(topology_.rank, segment_.input_publisher, broadcasts);
  const bool forwards = router_.should_forward(broadcasts);
  NetworkPipeline::Stages stages;
  stages.fill = [&](const Chunk& chunk, char* result) { local.fill(chunk, result); };
  stages.route = [&](const Chunk& chunk, std::vector<Route>& routes) {
    router_.route_broadcast(chunk, local.bytes(), forwards, routes);
  };
  stages.collect = [&](const Chunk& chunk, const char* result) { local.collect(chunk, result); };
  pipeline_.run(spans_of(broadcasts), stages, window());
}

void NetworkTransport::alltoall(const Alltoall& alltoall) {
  remote_alltoall_.start(alltoall, window());
  remote_alltoall_.make_progress();
  local_alltoall(topology_, segment_, alltoall, [&] { remote_alltoall_.make_progress(); });
  poll_until([&] { return remote_alltoall_.make_progress() || (segment_.fault().check(), false); });
}

void NetworkTransport::abort() {
  pings_.cancel();
  pipeline_.cancel();
  remote_alltoall_.cancel();
}

}  // namespace hvdtf
