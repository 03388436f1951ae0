#include "collectives/ragged.h"

#include "transport/metadata.h"

namespace hvdtf {

void gather_ragged(const Context& context, const std::vector<RaggedTensor>& tensors) {
  const Topology& topology = context.topology;
  std::vector<uint64_t> mine;  // the rows and the bytes of each
  for (const auto& [request, index, is_contributed] : tensors) {
    const Tensor& tensor = request->tensors[index];
    mine.push_back(is_contributed && !tensor.shape.empty() ? tensor.shape[0] : 0);
    mine.push_back(is_contributed ? tensor.bytes : 0);
  }
  const std::vector<uint64_t> all = gather_numbers(context.host, topology.size, mine);

  std::vector<Broadcasts> parts(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    auto rows_of = [&](int rank) { return all[rank * mine.size() + 2 * i]; };
    auto bytes_of = [&](int rank) { return all[rank * mine.size() + 2 * i + 1]; };
    uint64_t rows = 0, first_row = 0, bytes = 0;
    for (int rank = 0; rank < topology.size; ++rank) {
      if (rank == topology.rank) first_row = rows;
      rows += rows_of(rank);
      bytes += bytes_of(rank);
    }
    Request& request = *tensors[i].request;
    const char* from = request.tensors[tensors[i].index].input;
    char* to = context.allocate(request, tensors[i].index, rows, first_row, bytes);
    for (int rank = 0; rank < topology.size; ++rank) {
      if (bytes_of(rank) > 0) parts[i].push_back({rank, from, to, bytes_of(rank)});
      if (to) to += bytes_of(rank);
    }
  }
  context.transport.allgather(parts, context.joined);
}

}  // namespace hvdtf
