#include "collectives/ragged.h"
#include "util/error.h"

namespace hvdtf::allgather {

void prepare(Request& request, const Topology&) {
  for (const Tensor& tensor : request.tensors) {
    if (!tensor.shape.empty()) continue;
    throw Error(HVDTF_MISMATCH, "a scalar has no rows to gather. Reshape it to [1].");
  }
}

void run(const Context& context, const Requests& requests) {
  const bool has_joined = context.joined.contains(context.topology.rank);
  std::vector<RaggedTensor> tensors;
  for (Request* request : requests) {
    for (size_t i = 0; i < request->tensors.size(); ++i)
      tensors.push_back({request, i, !has_joined});
  }
  gather_ragged(context, tensors);
  context.finish_all(requests);
}

}  // namespace hvdtf::allgather
