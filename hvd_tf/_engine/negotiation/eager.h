// A small allreduce sends its inputs along with the agreement on its key, which saves the hop
// that would move them. Its inputs are then called eager, like MPI's small messages.
#pragma once

#include <cstring>

#include "request/request.h"
#include "util/range.h"

namespace hvdtf {

// In each hop of a round, a leader exchanges offers with up to kRadix - 1 others.
constexpr int kRadix = 8;
// For the inputs of all of a host's ranks to one request, and to all requests of one offer.
constexpr size_t kEagerBytes = 8 << 10;
constexpr size_t kEagerBytesPerOffer = 16 << 10;

// For each host, its inputs to a batch: request by request, rank by rank, tensor by tensor.
using EagerInputs = std::vector<std::string>;

inline size_t packed_bytes(const Request& request) {
  size_t bytes = 0;
  for (const Tensor& tensor : request.tensors) bytes += aligned(tensor.bytes);
  return bytes;
}

// Inputs reach every host only if a round is a single hop.
inline bool may_be_eager(const Request& request, const Topology& topology) {
  return topology.host_count() > 1 && topology.host_count() <= kRadix &&
         request.kind == HVDTF_ALLREDUCE && request.reduction != HVDTF_ADASUM && !request.on_gpu &&
         packed_bytes(request) * topology.largest_host <= kEagerBytes;
}

inline void pack_inputs(const Request& request, char* to) {
  for (const Tensor& tensor : request.tensors) {
    if (tensor.bytes > 0) std::memcpy(to, tensor.input, tensor.bytes);
    to += aligned(tensor.bytes);
  }
}

}  // namespace hvdtf
