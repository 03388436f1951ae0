#include <numeric>

#include "collectives/collective.h"
#include "util/error.h"

namespace hvdtf::alltoall {
namespace {

// What a sender tells each receiver first.
struct Header {
  int32_t rows;
  int32_t most_rows;  // that the sender has for any rank
};

std::vector<Header> exchange_headers(Transport& host, const std::vector<int32_t>& splits) {
  const int32_t most_rows = *std::max_element(splits.begin(), splits.end());
  std::vector<Header> sent(splits.size()), received(splits.size());
  Alltoall headers{{}, sizeof(Header)};
  for (size_t rank = 0; rank < splits.size(); ++rank) {
    sent[rank] = {splits[rank], most_rows};
    headers.blocks.push_back({reinterpret_cast<char*>(&sent[rank]), sizeof(Header),
                              reinterpret_cast<char*>(&received[rank]), sizeof(Header)});
  }
  host.alltoall(headers);
  return received;
}

void run_one(const Context& context, Request& request) {
  const std::vector<int32_t>& splits = *request.splits;
  const std::vector<Header> headers = exchange_headers(context.host, splits);
  const size_t row_bytes = request.tensors[0].row_bytes();
  Alltoall exchange{{}, 0};
  int64_t rows = 0;
  for (size_t rank = 0; rank < splits.size(); ++rank) {
    rows += request.answer[rank] = headers[rank].rows;
    exchange.largest = std::max(exchange.largest, headers[rank].most_rows * row_bytes);
  }
  const char* from = request.tensors[0].input;
  char* to = context.allocate(request, 0, rows, 0, rows * row_bytes);
  for (size_t rank = 0; rank < splits.size(); ++rank) {
    exchange.blocks.push_back({from, splits[rank] * row_bytes, to, headers[rank].rows * row_bytes});
    from += exchange.blocks[rank].sent;
    if (to) to += exchange.blocks[rank].received;
  }
  context.transport.alltoall(exchange);
}

}  // namespace

void prepare(Request& request, const Topology& topology) {
  const Tensor& tensor = request.tensors[0];
  if (tensor.shape.empty()) throw Error(HVDTF_INVALID, "a scalar has no rows to share out");
  if (tensor.dtype == kString) throw Error(HVDTF_INVALID, "it takes no strings. Use allgather.");
  const int64_t rows = tensor.shape[0], size = topology.size;
  if (!request.splits) {
    if (rows % size != 0) {
      throw Error(HVDTF_INVALID, rows, " rows do not divide among ", size, " ranks. Pass splits.");
    }
    if (rows / size > INT32_MAX) {
      throw Error(HVDTF_INVALID, rows / size, " rows for each rank pass the limit of ", INT32_MAX);
    }
    request.splits.emplace(size, rows / size);
  }
  const std::vector<int32_t>& splits = *request.splits;
  if (splits.size() != static_cast<size_t>(size)) {
    throw Error(HVDTF_INVALID, "splits has ", splits.size(), " entries, for ", size, " ranks");
  }
  if (int32_t least = *std::min_element(splits.begin(), splits.end()); least < 0) {
    throw Error(HVDTF_INVALID, "splits must not be negative, but holds ", least);
  }
  if (int64_t sum = std::accumulate(splits.begin(), splits.end(), int64_t{0}); sum > rows) {
    throw Error(HVDTF_INVALID, "splits adds up to ", sum, ", but the tensor has ", rows, " rows");
  }
}

void run(const Context& context, const Requests& requests) {
  for (Request* request : requests) run_one(context, *request);
  context.finish_all(requests);
}

}  // namespace hvdtf::alltoall
