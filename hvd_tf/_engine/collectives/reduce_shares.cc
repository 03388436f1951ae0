#include "collectives/collective.h"
#include "collectives/shares.h"

namespace hvdtf::reduce_shares {

void prepare(Request&, const Topology&) {}

// On one host this is a reducescatter. With several, every host needs all the sums, so it is an
// allreduce of which each rank keeps one share.
void run(const Context& context, const Requests& requests) {
  const Topology& topology = context.topology;
  const bool has_one_host = topology.host_count() == 1;
  const Shares shares(topology);
  Reductions reductions;
  for (Request* request : requests) {
    for (const Tensor& tensor : request->tensors) {
      for (int local = 0; local < shares.count; ++local) {
        const Range share = shares.of(local, tensor.count());
        reductions.push_back({tensor.dtype, request->formula(tensor, topology.size),
                              tensor.input + share.begin * kDtypes[tensor.dtype].size,
                              local == topology.local_rank ? tensor.output : nullptr, share.size(),
                              has_one_host ? local : Reduction::kEveryRank,
                              /*is_discarded_somewhere=*/true});
      }
    }
  }
  has_one_host ? context.transport.reducescatter(reductions)
               : context.transport.allreduce(reductions, context.joined);
  context.finish_all(requests);
}

}  // namespace hvdtf::reduce_shares
