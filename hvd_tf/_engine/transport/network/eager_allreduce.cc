#include "transport/network/eager_allreduce.h"

#include <utility>

#include "kernels/reduce.h"

namespace hvdtf {
namespace {

// One host's inputs to one tensor start at `first`, with `stride` bytes from rank to rank.
void reduce_host(const Tensor& tensor, const Formula& formula, const char* first, size_t stride,
                 size_t ranks, char* partial) {
  const size_t count = tensor.count();
  alignas(16) char cast[kEagerBytes];
  const char* sources[kMaxRanksPerHost];
  for (size_t rank = 0; rank < ranks; ++rank) {
    sources[rank] = first + rank * stride;
    if (formula.dtype == tensor.dtype) continue;
    char* to = cast + rank * aligned(tensor.bytes);
    convert(tensor.dtype, std::exchange(sources[rank], to), formula.dtype, to, count);
  }
  reduce(within_host(formula, ranks), sources, ranks, partial, count);
}

void reduce_all(const Topology& topology, const Requests& requests, const EagerInputs& inputs,
                char* results) {
  alignas(16) char partials[kRadix][kEagerBytes];
  const char* sources[kRadix];
  int host_sizes[kRadix];
  size_t earlier = 0;  // bytes of each rank's earlier requests
  for (const Request* request : requests) {
    const size_t stride = packed_bytes(*request);
    size_t offset = 0;
    for (const Tensor& tensor : request->tensors) {
      const Formula formula = request->formula(tensor, topology.size);
      for (int host = 0; host < topology.host_count(); ++host) {
        const size_t ranks = host_sizes[host] = topology.hosts[host].size();
        reduce_host(tensor, formula, inputs[host].data() + earlier * ranks + offset, stride, ranks,
                    partials[host]);
        sources[host] = partials[host];
      }
      reduce(between_hosts(formula, host_sizes), sources, topology.host_count(),
             results + earlier + offset, tensor.count());
      offset += aligned(tensor.bytes);
    }
    earlier += stride;
  }
}

}  // namespace

void eager_allreduce(const Topology& topology, SharedSegment& segment, const Requests& requests,
                     const EagerInputs* inputs) {
  char* results = segment.buffers.slot(0, segment.barrier.step());
  if (inputs) reduce_all(topology, requests, *inputs, results);
  segment.barrier.wait();
  for (const Request* request : requests) {
    for (const Tensor& tensor : request->tensors) {
      const Dtype wire = request->formula(tensor, topology.size).dtype;
      if (tensor.bytes > 0) convert(wire, results, tensor.dtype, tensor.output, tensor.count());
      results += aligned(tensor.bytes);
    }
  }
}

}  // namespace hvdtf
