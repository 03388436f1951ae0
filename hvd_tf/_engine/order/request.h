#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/bell.h"
#include "base/dtypes.h"
#include "base/topology.h"
#include "hvdtf.h"
#include "order/key.h"

namespace hvdtf {

struct Tensor {
  size_t row_bytes() const;

  Dtype dtype;
  std::vector<int64_t> shape;
  size_t bytes;
  const char* input;
  char* output;
};

enum class Caller { kNative, kPython };

// One rank's part of one collective.
struct Request {
  // Overwrites a new or a finished request, reusing its memory.
  void assign(const hvdtf_request& given, Caller caller);

  // Throws if this rank alone can tell that the request is wrong.
  void validate(const Topology& topology) const;
  // Fills in what follows from this rank's place in the set.
  void localize(const Topology& topology);
  // "allreduce 'dense/kernel'"
  std::string title() const;
  bool cancelled() const { return is_cancelled && is_cancelled(context); }
  bool reduces() const { return kind == HVDTF_ALLREDUCE || kind == HVDTF_REDUCESCATTER; }
  bool rows_may_differ() const { return kind == HVDTF_ALLGATHER || kind == HVDTF_ALLTOALL; }
  size_t bytes() const;
  // Null, and missing_memory is set, if there is none. The rank still takes part.
  char* allocate_output(size_t index, int64_t rows, int64_t first_row, size_t size);
  // Whether the output's size depends on the peers.
  bool is_ragged(const Tensor& tensor) const {
    return kind == HVDTF_ALLGATHER || tensor.dtype == kString;
  }
  Dtype wire_of(const Tensor& tensor) const {
    bool is_wide = tensor.dtype == kFloat32 || tensor.dtype == kFloat64;
    return wire >= 0 && is_wide ? static_cast<Dtype>(wire) : tensor.dtype;
  }

  std::string name;
  std::string origin;
  hvdtf_kind kind;
  int set;
  int reduction;
  int root;
  int wire;
  double prescale;
  double postscale;
  bool on_gpu;
  void* stream;
  std::vector<Tensor> tensors;
  std::vector<std::string> labels;
  std::optional<std::vector<int32_t>> splits;
  int32_t* answer;
  bool needs_everyone;
  bool calls_python;  // to allocate an output, which only the engine's own thread may do

  void* context;
  decltype(hvdtf_request::allocate) allocate;
  decltype(hvdtf_request::is_cancelled) is_cancelled;
  decltype(hvdtf_request::done) done;

  std::shared_ptr<void> ready;  // an event on that stream
  Key key{};
  uint64_t ticket = 0;        // from the board; 0 unless it could be withdrawn
  double submitted = 0;       // on the watchdog's clock
  uint64_t number = 0;        // its place in the set's order
  Clock::time_point called;   // set for a join, and for the timeline
  Clock::time_point started;  // set for the timeline
  size_t missing_memory = 0;  // the size of an output that could not be allocated
};

using Requests = std::vector<Request*>;

// A rank's rows in a reducescatter.
struct Share {
  Share(int64_t rows, int rank, int size)
      : first(rows / size * rank + std::min<int64_t>(rank, rows % size)),
        count(rows / size + (rank < rows % size)) {}

  int64_t first;
  int64_t count;
};

const char* kind_name(hvdtf_kind kind);

}  // namespace hvdtf
