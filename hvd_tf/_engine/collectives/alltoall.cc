// The ranks first tell each other how many rows each block has, and then send the blocks. A batch
// does the first for all its tensors at once. Between hosts its small blocks travel together too,
// so that many alltoalls cost the hops of one.

#include <algorithm>
#include <memory>
#include <numeric>

#include "collectives/collective.h"
#include "util/error.h"

namespace hvdtf::alltoall {
namespace {

// A block that is larger takes longer to copy than a hop does.
constexpr size_t kLargestPacked = 1 << 20;

// What a sender tells each receiver first, for each tensor.
struct Header {
  int32_t rows;
  int32_t most_rows;  // that the sender has for any rank
};

// By peer, and then by tensor.
std::vector<Header> exchange_headers(Transport& host, size_t size, const Requests& requests) {
  std::vector<const int32_t*> splits;
  for (const Request* request : requests) {
    for (size_t i = 0; i < request->tensors.size(); ++i) {
      splits.push_back(request->splits->data() + i * size);
    }
  }
  const size_t count = splits.size(), bytes = count * sizeof(Header);
  std::vector<Header> sent(size * count), received(size * count);
  for (size_t i = 0; i < count; ++i) {
    const int32_t most_rows = *std::max_element(splits[i], splits[i] + size);
    for (size_t peer = 0; peer < size; ++peer)
      sent[peer * count + i] = {splits[i][peer], most_rows};
  }
  Alltoall headers{{}, bytes};
  for (size_t peer = 0; peer < size; ++peer) {
    headers.blocks.push_back({reinterpret_cast<char*>(&sent[peer * count]), bytes,
                              reinterpret_cast<char*>(&received[peer * count]), bytes});
  }
  host.alltoall(headers);
  return received;
}

// Allocates one tensor's output. Its headers lie `stride` apart.
Alltoall plan(const Context& context, Request& request, size_t index, const Header* headers,
              size_t stride) {
  const size_t size = context.topology.size, row_bytes = request.tensors[index].row_bytes();
  const int32_t* splits = request.splits->data() + index * size;
  int32_t* received = request.answer + index * size;
  Alltoall exchange{{}, 0};
  int64_t rows = 0;
  for (size_t peer = 0; peer < size; ++peer) {
    rows += received[peer] = headers[peer * stride].rows;
    exchange.largest = std::max(exchange.largest, headers[peer * stride].most_rows * row_bytes);
  }
  const char* from = request.tensors[index].input;
  char* to = context.allocate(request, index, rows, 0, rows * row_bytes);
  for (size_t peer = 0; peer < size; ++peer) {
    exchange.blocks.push_back({from, splits[peer] * row_bytes, to, received[peer] * row_bytes});
    from += exchange.blocks[peer].sent;
    if (to) to += exchange.blocks[peer].received;
  }
  return exchange;
}

// One exchange, whose block for each peer holds that peer's blocks of all these.
void run_packed(const Context& context, const std::vector<Alltoall>& exchanges) {
  const size_t size = context.topology.size;
  Alltoall packed{std::vector<Alltoall::Block>(size), 0};
  size_t total = 0;
  for (const Alltoall& each : exchanges) {
    packed.largest += each.largest;
    for (size_t peer = 0; peer < size; ++peer) {
      packed.blocks[peer].sent += each.blocks[peer].sent;
      packed.blocks[peer].received += each.blocks[peer].received;
      total += each.blocks[peer].sent + each.blocks[peer].received;
    }
  }
  const std::unique_ptr<char[]> buffer(new char[total]);
  char* next = buffer.get();
  for (size_t peer = 0; peer < size; ++peer) {
    packed.blocks[peer].from = next;
    for (const Alltoall& each : exchanges) {
      next = std::copy_n(each.blocks[peer].from, each.blocks[peer].sent, next);
    }
    packed.blocks[peer].to = next;
    next += packed.blocks[peer].received;
  }
  context.host.alltoall(packed);
  for (size_t peer = 0; peer < size; ++peer) {
    const char* arrived = packed.blocks[peer].to;
    for (const Alltoall& each : exchanges) {
      const Alltoall::Block& block = each.blocks[peer];
      if (block.to) std::copy_n(arrived, block.received, block.to);
      arrived += block.received;
    }
  }
}

void check_splits(const int32_t* splits, int64_t size, int64_t rows) {
  if (int32_t least = *std::min_element(splits, splits + size); least < 0) {
    throw Error(HVDTF_INVALID, "splits must not be negative, but holds ", least);
  }
  if (int64_t sum = std::accumulate(splits, splits + size, int64_t{0}); sum > rows) {
    throw Error(HVDTF_INVALID, "splits adds up to ", sum, ", but the tensor has ", rows, " rows");
  }
}

int32_t equal_split(int64_t rows, int64_t size) {
  if (rows % size != 0) {
    throw Error(HVDTF_INVALID, rows, " rows do not divide among ", size, " ranks. Pass splits.");
  }
  if (rows / size > INT32_MAX) {
    throw Error(HVDTF_INVALID, rows / size, " rows for each rank pass the limit of ", INT32_MAX);
  }
  return rows / size;
}

}  // namespace

void prepare(Request& request, const Topology& topology) {
  const size_t size = topology.size, count = request.tensors.size();
  const bool is_equal = !request.splits;
  if (is_equal) request.splits.emplace();
  std::vector<int32_t>& splits = *request.splits;
  for (const Tensor& tensor : request.tensors) {
    if (tensor.shape.empty()) throw Error(HVDTF_INVALID, "a scalar has no rows to share out");
    if (tensor.dtype == kString) throw Error(HVDTF_INVALID, "it takes no strings. Use allgather.");
    if (is_equal) splits.insert(splits.end(), size, equal_split(tensor.shape[0], size));
  }
  if (splits.size() != size * count) {
    throw Error(HVDTF_INVALID, "splits has ", splits.size(), " entries, for ", size, " ranks");
  }
  for (size_t i = 0; i < count; ++i) {
    check_splits(&splits[i * size], size, request.tensors[i].shape[0]);
  }
}

void run(const Context& context, const Requests& requests) {
  const size_t size = context.topology.size;
  const std::vector<Header> headers = exchange_headers(context.host, size, requests);
  const size_t count = headers.size() / size;
  const bool may_pack =
      count > 1 && context.topology.host_count() > 1 && &context.transport == &context.host;
  const Header* next = headers.data();
  std::vector<Alltoall> small;
  for (Request* request : requests) {
    for (size_t i = 0; i < request->tensors.size(); ++i) {
      Alltoall exchange = plan(context, *request, i, next++, count);
      if (may_pack && exchange.largest <= kLargestPacked) {
        small.push_back(std::move(exchange));
      } else {
        context.transport.alltoall(exchange);
      }
    }
  }
  if (!small.empty()) run_packed(context, small);
  context.finish_all(requests);
}

}  // namespace hvdtf::alltoall
