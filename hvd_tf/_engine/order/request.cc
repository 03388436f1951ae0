#include "order/request.h"

#include <cmath>
#include <numeric>

#include "base/bounds.h"
#include "base/error.h"

namespace hvdtf {
namespace {

void validate_splits(const Request& request, int size) {
  const int64_t rows = request.tensors[0].shape[0];
  if (!request.splits) {
    if (rows % size == 0) return;
    throw Error(HVDTF_INVALID, rows, " rows do not divide among ", size, " ranks. Pass splits.");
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

}  // namespace

size_t Tensor::row_bytes() const {
  return std::accumulate(shape.begin() + 1, shape.end(), kDtypes[dtype].size, std::multiplies<>());
}

const char* kind_name(hvdtf_kind kind) {
  static constexpr const char* kNames[] = {"allreduce",     "broadcast", "allgather", "alltoall",
                                           "reducescatter", "barrier",   "join"};
  return kNames[kind];
}

void Request::assign(const hvdtf_request& given, Caller caller) {
  name.assign(given.key, given.key_bytes);
  origin = given.origin;
  kind = static_cast<hvdtf_kind>(given.kind);
  set = given.process_set;
  reduction = given.reduction;
  root = given.root;
  wire = given.wire;
  prescale = given.prescale;
  postscale = given.postscale;
  on_gpu = given.on_gpu;
  stream = given.stream;
  labels.assign(given.labels, given.labels + given.label_count);
  splits.reset();
  if (given.splits) splits.emplace(given.splits, given.splits + given.split_count);
  answer = given.answer;
  needs_everyone = given.needs_everyone ||
                   (kind != HVDTF_ALLREDUCE && kind != HVDTF_ALLGATHER && kind != HVDTF_BARRIER);
  context = given.context;
  allocate = given.allocate;
  is_cancelled = given.is_cancelled;
  done = given.done;
  ticket = missing_memory = 0;
  called = started = {};
  calls_python = false;
  tensors.resize(given.tensor_count);
  for (size_t i = 0; i < given.tensor_count; ++i) {
    const hvdtf_tensor& from = given.tensors[i];
    Tensor& tensor = tensors[i];
    tensor.dtype = checked_dtype(from.dtype);
    tensor.shape.assign(from.shape, from.shape + from.ndim);
    tensor.bytes = from.bytes;
    tensor.input = static_cast<const char*>(from.input);
    tensor.output = static_cast<char*>(from.output);
    calls_python |= caller == Caller::kPython && (rows_may_differ() || !tensor.output);
  }
}

std::string Request::title() const {
  return name.empty() ? kind_name(kind) : text(kind_name(kind), " ", quote(name));
}

size_t Request::bytes() const {
  size_t total = 0;
  for (const Tensor& tensor : tensors) total += tensor.bytes;
  return total;
}

char* Request::allocate_output(size_t index, int64_t rows, int64_t first_row, size_t size) {
  if (!allocate) return nullptr;  // it stands in for a rank that has joined
  char* output = static_cast<char*>(allocate(context, index, rows, first_row, size));
  if (!output && size > 0) missing_memory = size;
  return output;
}

void Request::localize(const Topology& topology) {
  if (kind == HVDTF_JOIN) called = Clock::now();
  if (kind == HVDTF_ALLTOALL && !splits) {
    splits.emplace(topology.size, tensors[0].shape[0] / topology.size);
  }
}

void Request::validate(const Topology& topology) const {
  if (name.size() > kMaxKeyBytes) {
    throw Error(HVDTF_INVALID, "the name has ", name.size(), " bytes; the limit is ", kMaxKeyBytes);
  }
  if (kind == HVDTF_BROADCAST && topology.position_of(root) < 0) {
    throw Error(HVDTF_INVALID, "root_rank is ", root, ", but ",
                topology.set_id ? text("process set ", topology.set_id, " does not hold that rank")
                                : text("the ranks are 0 to ", topology.size - 1));
  }
  if (kind == HVDTF_REDUCESCATTER && reduction != HVDTF_SUM && reduction != HVDTF_AVERAGE) {
    throw Error(HVDTF_INVALID, "op must be Sum or Average, not ", reduction_info(reduction).name);
  }
  if (!std::isfinite(prescale) || !std::isfinite(postscale)) {
    throw Error(HVDTF_INVALID, "scale factors must be finite, not ", prescale, " and ", postscale);
  }
  if (wire >= 0 && !is_half(checked_dtype(wire))) {
    throw Error(HVDTF_INVALID, "cannot compress to ", kDtypes[wire].name);
  }
  for (const Tensor& tensor : tensors) {
    if (kind == HVDTF_ALLGATHER && tensor.shape.empty()) {
      throw Error(HVDTF_MISMATCH, "a scalar has no rows to gather. Reshape it to [1].");
    }
    if ((kind == HVDTF_ALLTOALL || kind == HVDTF_REDUCESCATTER) && tensor.shape.empty()) {
      throw Error(HVDTF_INVALID, "a scalar has no rows to share out");
    }
    if (kind == HVDTF_ALLTOALL && tensor.dtype == kString) {
      throw Error(HVDTF_INVALID, "it takes no strings. Use allgather.");
    }
    if (on_gpu && tensor.dtype == kString) throw Error(HVDTF_INVALID, "a GPU holds no strings");
    if (reduces()) check_reduction(tensor.dtype, reduction);
    if (tensor.dtype == kBool && (prescale != 1 || postscale != 1)) {
      throw Error(HVDTF_INVALID, "bool cannot be scaled by ", prescale, " and ", postscale);
    }
  }
  if (kind == HVDTF_ALLTOALL) validate_splits(*this, topology.size);
}

}  // namespace hvdtf
