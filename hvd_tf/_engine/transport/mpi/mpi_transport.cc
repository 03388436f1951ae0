#include "transport/mpi/mpi_transport.h"

#include "transport/shm/local_alltoall.h"
#include "transport/shm/local_broadcast.h"
#include "transport/shm/local_reduction.h"

namespace hvdtf {

MpiTransport::MpiTransport(const Channel& channel, SharedSegment& segment)
    : topology_(channel.topology),
      segment_(segment),
      scratch_(segment.buffers.chunk_bytes),
      router_(channel.topology),
      pipeline_(channel, segment),
      remote_alltoall_(channel) {}

NetworkPipeline::Stages MpiTransport::reduction_stages(LocalReduction& local,
                                                       const JoinedRanks& joined) {
  contributing_hosts_.clear();
  for (int host = 0; host < topology_.host_count(); ++host) {
    const std::vector<int>& ranks = topology_.hosts[host];
    if (!std::all_of(ranks.begin(), ranks.end(), [&](int rank) { return joined.contains(rank); })) {
      contributing_hosts_.push_back(host);
    }
  }
  NetworkPipeline::Stages stages;
  stages.publish = [&](const Chunk& chunk) { local.publish(chunk, local.own_slice(chunk)); };
  stages.fill = [&](const Chunk& chunk, char* result) {
    local.reduce_partially(chunk, local.own_slice(chunk), result);
  };
  stages.reduce = [&](const Chunk& chunk, Range range, const std::vector<const char*>& partials,
                      char* result) {
    contributions_.clear();
    for (int host : contributing_hosts_) contributions_.push_back(partials[host]);
    local.reduce_hosts(chunk, range, contributions_, result);
  };
  stages.collect = [&](const Chunk& chunk, const char* result) {
    local.collect(chunk, chunk.all(), result);
  };
  return stages;
}

void MpiTransport::allreduce(const Reductions& reductions, const JoinedRanks& joined,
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
  pipeline_.run(spans_of(reductions), stages);
  progress(reductions.size());
}

void MpiTransport::reducescatter(const Reductions& reductions) {
  LocalReduction local(topology_, segment_, scratch_.data(), reductions, {});
  NetworkPipeline::Stages stages = reduction_stages(local, {});
  stages.route = [&](const Chunk& chunk, std::vector<Route>& routes) {
    router_.route_reducescatter(chunk, routes);
  };
  pipeline_.run(spans_of(reductions), stages);
}

void MpiTransport::broadcast(const Broadcasts& broadcasts) {
  const LocalBroadcast local(topology_.rank, broadcasts);
  const bool forwards = router_.should_forward(broadcasts);
  NetworkPipeline::Stages stages;
  stages.fill = [&](const Chunk& chunk, char* result) { local.fill(chunk, result); };
  stages.route = [&](const Chunk& chunk, std::vector<Route>& routes) {
    router_.route_broadcast(chunk, local.bytes(), forwards, routes);
  };
  stages.collect = [&](const Chunk& chunk, const char* result) { local.collect(chunk, result); };
  pipeline_.run(spans_of(broadcasts), stages);
}

void MpiTransport::alltoall(const Alltoall& alltoall) {
  remote_alltoall_.start(alltoall);
  remote_alltoall_.make_progress();
  local_alltoall(topology_, segment_, alltoall, [&] { remote_alltoall_.make_progress(); });
  poll_until([&] { return remote_alltoall_.make_progress() || (segment_.fault().check(), false); });
}

void MpiTransport::abort() {
  pipeline_.cancel();
  remote_alltoall_.cancel();
}

}  // namespace hvdtf
