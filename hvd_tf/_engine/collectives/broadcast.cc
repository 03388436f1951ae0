#include "collectives/ragged.h"
#include "util/error.h"

namespace hvdtf::broadcast {

void prepare(Request& request, const Topology& topology) {
  if (topology.position_of(request.root) >= 0) return;
  throw Error(HVDTF_INVALID, "root_rank is ", request.root, ", but ",
              topology.set_id ? text("process set ", topology.set_id, " does not hold that rank")
                              : text("the ranks are 0 to ", topology.size - 1));
}

void run(const Context& context, const Requests& requests) {
  Broadcasts broadcasts;
  std::vector<RaggedTensor> strings;
  for (Request* request : requests) {
    const int root = context.topology.position_of(request->root);
    for (size_t i = 0; i < request->tensors.size(); ++i) {
      const Tensor& tensor = request->tensors[i];
      if (tensor.dtype == kString) {
        strings.push_back({request, i, root == context.topology.rank});
      } else {
        broadcasts.push_back({root, tensor.input, tensor.output, tensor.bytes});
      }
    }
  }
  if (!strings.empty()) gather_ragged(context, strings);
  if (!broadcasts.empty()) context.transport.broadcast(broadcasts);
  context.finish_all(requests);
}

}  // namespace hvdtf::broadcast
