#include "collectives/adasum.h"
#include "collectives/collective.h"

namespace hvdtf::allreduce {

void prepare(Request&, const Topology&) {}

void run(const Context& context, const Requests& requests) {
  Requests sums, adasums;
  Reductions reductions, adasum_tensors;
  sums.reserve(requests.size());
  reductions.reserve(requests.size());
  for (Request* request : requests) {
    const bool is_adasum = request->reduction == HVDTF_ADASUM;
    (is_adasum ? adasums : sums).push_back(request);
    for (const Tensor& tensor : request->tensors) {
      const Formula formula = request->formula(tensor, context.topology.size);
      (is_adasum ? adasum_tensors : reductions)
          .push_back({tensor.dtype, formula, tensor.input, tensor.output, tensor.count()});
    }
  }

  // Each request finishes with its last chunk, so that its update overlaps with the rest.
  size_t next = 0, tensors_done = 0;
  auto finish_complete = [&](size_t complete) {
    while (next < sums.size() && tensors_done + sums[next]->tensors.size() <= complete) {
      tensors_done += sums[next]->tensors.size();
      context.finish(*sums[next++]);
    }
  };
  if (!sums.empty())
    context.transport.allreduce(reductions, context.joined, std::ref(finish_complete));

  if (adasums.empty()) return;
  adasum_tensors = context.transport.adasum(adasum_tensors, context.joined, context.host);
  for (const Reduction& tensor : adasum_tensors) {
    context.transport.run_on_host(tensor,
                                  [&](const Reduction& on_host) { adasum(context, on_host); });
  }
  context.finish_all(adasums);
}

}  // namespace hvdtf::allreduce
