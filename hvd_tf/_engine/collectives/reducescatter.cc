#include "collectives/collective.h"
#include "util/error.h"

namespace hvdtf::reducescatter {

void prepare(Request& request, const Topology&) {
  if (request.reduction != HVDTF_SUM && request.reduction != HVDTF_AVERAGE) {
    throw Error(HVDTF_INVALID, "op must be Sum or Average, not ",
                reduction_info(request.reduction).name);
  }
  for (const Tensor& tensor : request.tensors) {
    if (tensor.shape.empty()) throw Error(HVDTF_INVALID, "a scalar has no rows to share out");
  }
}

void run(const Context& context, const Requests& requests) {
  const int size = context.topology.size;
  Reductions reductions;
  for (Request* request : requests) {
    for (size_t i = 0; i < request->tensors.size(); ++i) {
      const Tensor& tensor = request->tensors[i];
      const size_t row_bytes = tensor.row_bytes();
      int64_t first = 0;
      for (int rank = 0; rank < size; ++rank) {
        // The lower ranks take the rows that are left over.
        const int64_t rows = tensor.shape[0] / size + (rank < tensor.shape[0] % size);
        char* output = nullptr;
        if (rank == context.topology.rank) {
          output = tensor.output ? tensor.output
                                 : context.allocate(*request, i, rows, first, rows * row_bytes);
        }
        reductions.push_back({tensor.dtype, request->formula(tensor, size),
                              tensor.input + first * row_bytes, output,
                              rows * row_bytes / kDtypes[tensor.dtype].size, rank});
        first += rows;
      }
    }
  }
  context.transport.reducescatter(reductions);
  context.finish_all(requests);
}

}  // namespace hvdtf::reducescatter
