#include "move/plan.h"

namespace hvdtf {

std::vector<Reduction> plan_reductions(const Requests& allreduces, int size) {
  std::vector<Reduction> reductions;
  reductions.reserve(allreduces.size());
  for (const Request* request : allreduces) {
    for (const Tensor& tensor : request->tensors) {
      Formula formula{request->wire_of(tensor), request->reduction, request->prescale,
                      request->postscale, request->reduction == HVDTF_AVERAGE ? size : 1};
      reductions.push_back({tensor.dtype, formula, tensor.input, tensor.output,
                            tensor.bytes / kDtypes[tensor.dtype].size});
    }
  }
  return reductions;
}

std::vector<Parcel> plan_parcels(const Requests& requests, Pipeline& pipeline) {
  const Topology& topology = pipeline.topology;
  std::vector<uint64_t> mine;  // rows and bytes of each ragged tensor
  for (const Request* request : requests) {
    bool gives = request->kind == HVDTF_ALLGATHER || request->root == topology.rank;
    for (const Tensor& tensor : request->tensors) {
      if (!request->is_ragged(tensor)) continue;
      mine.push_back(gives && !tensor.shape.empty() ? tensor.shape[0] : 0);
      mine.push_back(gives ? tensor.bytes : 0);
    }
  }
  const std::vector<uint64_t> all = gather_numbers(pipeline, mine);

  std::vector<Parcel> parcels;
  size_t column = 0;
  for (Request* request : requests) {
    for (size_t index = 0; index < request->tensors.size(); ++index) {
      const Tensor& tensor = request->tensors[index];
      if (!request->is_ragged(tensor)) {
        parcels.push_back({request->root, tensor.input, tensor.output, tensor.bytes});
        continue;
      }
      auto rows_of = [&](int rank) { return all[rank * mine.size() + column]; };
      auto bytes_of = [&](int rank) { return all[rank * mine.size() + column + 1]; };
      uint64_t rows = 0, first_row = 0, bytes = 0;
      for (int rank = 0; rank < topology.size; ++rank) {
        if (rank == topology.rank) first_row = rows;
        rows += rows_of(rank);
        bytes += bytes_of(rank);
      }
      // A rank without memory still sends its part, so that the others finish.
      char* to =
          static_cast<char*>(request->allocate(request->context, index, rows, first_row, bytes));
      if (!to && bytes > 0) request->missing_memory = bytes;
      for (int rank = 0; rank < topology.size; ++rank) {
        if (bytes_of(rank) > 0) parcels.push_back({rank, tensor.input, to, bytes_of(rank)});
        if (to) to += bytes_of(rank);
      }
      column += 2;
    }
  }
  return parcels;
}

}  // namespace hvdtf
