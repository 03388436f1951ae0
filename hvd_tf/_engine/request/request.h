#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "hvdtf.h"
#include "kernels/reduce.h"
#include "request/key.h"
#include "request/traits.h"
#include "util/dtypes.h"
#include "util/polling.h"
#include "util/topology.h"

namespace hvdtf {

struct Tensor {
  size_t count() const { return bytes / kDtypes[dtype].size; }
  size_t row_bytes() const;

  Dtype dtype;
  std::vector<int64_t> shape;
  size_t bytes;
  const char* input;
  char* output;
};

enum class Caller { kNative, kPython };

// One rank's part of one collective, or of one message.
struct Request {
  // Overwrites a new or a finished request, reusing its memory.
  void assign(const hvdtf_request& given, Caller caller);

  // Throws if the options that all collectives share are wrong.
  void validate() const;
  // "allreduce 'dense/kernel'", or "send 'hidden' to rank 1"
  std::string title() const;
  bool cancelled() const { return is_cancelled && is_cancelled(context); }
  bool holds_a_thread() const {
    return !on_gpu || ends_on_stream || (is_awaited && is_awaited(context));
  }
  bool has(Trait trait) const { return !is_message(kind) && kCollectives[kind].traits & trait; }
  size_t bytes() const;
  // When memory has run out, this returns null and sets missing_memory. The rank still takes part.
  char* allocate_output(size_t index, int64_t rows, int64_t first_row, size_t size);
  Formula formula(const Tensor& tensor, int ranks) const {
    const bool is_wide = tensor.dtype == kFloat32 || tensor.dtype == kFloat64;
    return {wire >= 0 && is_wide ? static_cast<Dtype>(wire) : tensor.dtype, reduction, prescale,
            postscale, reduction == HVDTF_AVERAGE ? ranks : 1};
  }

  std::string name;
  std::string origin;
  hvdtf_kind kind;
  int set;
  int reduction;
  int root;  // or the peer
  int wire;
  double prescale;
  double postscale;
  bool on_gpu;
  bool ends_on_stream;
  void* stream;
  void* finished;
  std::vector<Tensor> tensors;
  std::vector<std::string> labels;
  std::optional<std::vector<int32_t>> splits;
  int32_t* answer;
  int64_t* receipt;
  int64_t reply_to;
  std::vector<int> peers;  // the ranks that could be at the other end of a message
  bool needs_everyone;
  bool calls_python;  // to allocate an output, which only the engine's own thread may do

  void* context;
  decltype(hvdtf_request::allocate) allocate;
  decltype(hvdtf_request::is_cancelled) is_cancelled;
  decltype(hvdtf_request::is_awaited) is_awaited;
  decltype(hvdtf_request::done) done;

  std::shared_ptr<void> ready;  // an event on `stream`, after which the input is written
  Key key{};
  uint64_t ticket = 0;        // from the negotiation table; 0 unless it could be withdrawn
  double submitted = 0;       // on the watchdog's clock
  uint64_t number = 0;        // its place in the set's order, or among this rank's messages
  uint64_t join_order = 0;    // of a join: higher on a rank that joined later
  Clock::time_point called;   // set for the timeline
  Clock::time_point started;  // set for the timeline
  size_t missing_memory = 0;  // the size of an output that could not be allocated
};

using Requests = std::vector<Request*>;

}  // namespace hvdtf
