#pragma once

#include "transport/network/network_pipeline.h"
#include "transport/network/remote_alltoall.h"
#include "transport/network/router.h"

namespace hvdtf {

class LocalReduction;

// Moves host memory between ranks on several hosts: through shared memory within each host, and
// once for each host over the carrier's point-to-point calls, by the routes of route.h. MPI's own
// collectives spin, cannot be cancelled, and do not fix the order of summing.
class NetworkTransport : public Transport {
 public:
  // See NetworkPipeline for on_drain.
  NetworkTransport(const Channel& channel, SharedSegment& segment, std::function<void()> on_drain);

  void allreduce(const Reductions&, const JoinedRanks&, const Progress&) override;
  void reducescatter(const Reductions&) override;
  void broadcast(const Broadcasts&) override;
  void alltoall(const Alltoall&) override;
  void abort() override;

 private:
  // These are collectives at their first call.
  Window& window();
  Duration measure_round_trip();
  NetworkPipeline::Stages reduction_stages(LocalReduction& local, const JoinedRanks& joined);

  const Topology& topology_;
  SharedSegment& segment_;
  Transfers pings_;
  char ping_bytes_[2] = {};
  std::optional<Window> window_;
  std::vector<char> scratch_;
  const Grid grid_;
  Router router_;
  NetworkPipeline pipeline_;
  RemoteAlltoall remote_alltoall_;
  // For each host, the ranks of those before it. A host whose ranks have all joined counts as none.
  std::vector<int> ranks_before_;
  std::vector<int> contribution_sizes_;
  std::vector<const char*> contributions_;
};

}  // namespace hvdtf
