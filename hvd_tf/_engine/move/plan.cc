#include "move/plan.h"

namespace hvdtf {

std::vector<Reduction> plan_reductions(const Requests& requests, const Topology& topology) {
  std::vector<Reduction> reductions;
  reductions.reserve(requests.size());
  for (Request* request : requests) {
    for (Tensor& tensor : request->tensors) {
      const size_t size = kDtypes[tensor.dtype].size;
      Formula formula{request->wire_of(tensor), request->reduction, request->prescale,
                      request->postscale, request->reduction == HVDTF_AVERAGE ? topology.size : 1};
      if (request->kind == HVDTF_ALLREDUCE) {
        reductions.push_back(
            {tensor.dtype, formula, tensor.input, tensor.output, tensor.bytes / size});
        continue;
      }
      if (Share own(tensor.shape[0], topology.rank, topology.size); !tensor.output) {
        tensor.output = request->allocate_output(&tensor - request->tensors.data(), own.count,
                                                 own.first, own.count * tensor.row_bytes());
      }
      for (int rank = 0; rank < topology.size; ++rank) {
        Share share(tensor.shape[0], rank, topology.size);
        reductions.push_back({tensor.dtype, formula,
                              tensor.input + share.first * tensor.row_bytes(),
                              rank == topology.rank ? tensor.output : nullptr,
                              share.count * tensor.row_bytes() / size, true});
      }
    }
  }
  return reductions;
}

Swap plan_swap(Request& alltoall, Pipeline& pipeline) {
  const Tensor& tensor = alltoall.tensors[0];
  const std::vector<int32_t>& splits = *alltoall.splits;
  const int size = pipeline.topology.size;
  struct Notice {
    int32_t rows;
    int32_t most_rows;  // that the sender has for any rank
  };
  const int32_t most_rows = *std::max_element(splits.begin(), splits.end());
  std::vector<Notice> sent(size), received(size);
  Swap swap{{}, sizeof(Notice)};
  for (int rank = 0; rank < size; ++rank) {
    sent[rank] = {splits[rank], most_rows};
    swap.blocks.push_back({reinterpret_cast<char*>(&sent[rank]), sizeof(Notice),
                           reinterpret_cast<char*>(&received[rank]), sizeof(Notice)});
  }
  swap_blocks(pipeline, swap);

  const size_t row_bytes = tensor.row_bytes();
  int64_t rows = 0;
  swap.largest = 0;
  for (int rank = 0; rank < size; ++rank) {
    rows += alltoall.answer[rank] = received[rank].rows;
    swap.largest = std::max(swap.largest, received[rank].most_rows * row_bytes);
  }
  const char* from = tensor.input;
  char* to = alltoall.allocate_output(0, rows, 0, rows * row_bytes);
  for (int rank = 0; rank < size; ++rank) {
    swap.blocks[rank] = {from, splits[rank] * row_bytes, to, received[rank].rows * row_bytes};
    from += swap.blocks[rank].sent;
    if (to) to += swap.blocks[rank].received;
  }
  return swap;
}

std::vector<Parcel> plan_parcels(const Requests& requests, Pipeline& pipeline) {
  const Topology& topology = pipeline.topology;
  std::vector<uint64_t> mine;  // rows and bytes of each ragged tensor
  for (const Request* request : requests) {
    bool gives = request->kind == HVDTF_ALLGATHER
                     ? !pipeline.is_absent(topology.rank)
                     : request->root == topology.job_ranks[topology.rank];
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
        parcels.push_back(
            {topology.position_of(request->root), tensor.input, tensor.output, tensor.bytes});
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
      char* to = request->allocate_output(index, rows, first_row, bytes);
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
