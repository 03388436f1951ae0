#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/dtypes.h"
#include "hvdtf.h"
#include "order/key.h"

namespace hvdtf {

struct Tensor {
  Dtype dtype;
  std::vector<int64_t> shape;
  size_t bytes;
  const char* input;
  char* output;
};

// One rank's part of one collective.
struct Request {
  // Overwrites a new or a finished request, reusing its memory.
  void assign(const hvdtf_request& given);

  // Throws if this rank alone can tell that the request is wrong.
  void validate(int size) const;
  // "allreduce 'dense/kernel'"
  std::string title() const;
  bool cancelled() const { return is_cancelled && is_cancelled(context); }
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
  int reduction;
  int root;
  int wire;
  double prescale;
  double postscale;
  bool on_gpu;
  void* stream;
  std::vector<Tensor> tensors;
  std::vector<std::string> labels;

  void* context;
  decltype(hvdtf_request::allocate) allocate;
  decltype(hvdtf_request::is_cancelled) is_cancelled;
  decltype(hvdtf_request::done) done;

  std::shared_ptr<void> ready;  // an event on that stream
  Key key{};
  uint64_t ticket = 0;        // from the board; 0 unless it could be withdrawn
  double submitted = 0;       // on the watchdog's clock
  size_t missing_memory = 0;  // the size of an output that could not be allocated
};

const char* kind_name(hvdtf_kind kind);

}  // namespace hvdtf
