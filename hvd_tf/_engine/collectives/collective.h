// What each row of request/traits.h defines, in the file of its name.
#pragma once

#include "request/request.h"
#include "transport/transport.h"

namespace hvdtf {

// What a collective works with, wherever its tensors are.
struct Context {
  // Null if memory has run out.
  char* allocate(Request& request, size_t index, int64_t rows, int64_t first_row,
                 size_t bytes) const {
    char* output = request.allocate_output(index, rows, first_row, bytes);
    if (output && on_allocation) on_allocation(request);
    return output;
  }
  void finish_all(const Requests& requests) const {
    for (Request* request : requests) finish(*request);
  }

  const Topology& topology;
  const JoinedRanks& joined;
  Transport& transport;  // for the requests' tensors
  Transport& host;       // for host memory, such as sizes
  // Gives a request back to its caller, once its bytes have moved or are queued to.
  std::function<void(Request&)> finish;
  std::function<void(const Request&)> on_allocation = nullptr;
};

// prepare() runs at submission. It throws if this rank alone can tell that the request is wrong.
// run() gets a batch's requests of its kind, in the same order on every rank, and finishes each.
#define X(kind, name, traits)                                 \
  namespace name {                                            \
  void prepare(Request& request, const Topology& topology);   \
  void run(const Context& context, const Requests& requests); \
  }
HVDTF_COLLECTIVES(X)
#undef X

struct CollectiveFunctions {
  decltype(&allreduce::prepare) prepare;
  decltype(&allreduce::run) run;
};

inline constexpr CollectiveFunctions kCollectiveFunctions[] = {
#define X(kind, name, traits) {name::prepare, name::run},
    HVDTF_COLLECTIVES(X)
#undef X
};

// Runs a batch, kind by kind.
inline void run_collectives(const Context& context, const Requests& requests) {
  Requests by_kind[std::size(kCollectives)];
  for (Request* request : requests) by_kind[request->kind].push_back(request);
  for (size_t kind = 0; kind < std::size(by_kind); ++kind) {
    if (!by_kind[kind].empty()) kCollectiveFunctions[kind].run(context, by_kind[kind]);
  }
}

}  // namespace hvdtf
