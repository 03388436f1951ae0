#include "request/request.h"

#include <cmath>
#include <numeric>

#include "util/error.h"
#include "util/limits.h"

namespace hvdtf {

size_t Tensor::row_bytes() const {
  return std::accumulate(shape.begin() + 1, shape.end(), kDtypes[dtype].size, std::multiplies<>());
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
  ends_on_stream = given.ends_on_stream;
  finished = given.finished;
  stream = given.stream;
  labels.assign(given.labels, given.labels + given.label_count);
  splits.reset();
  if (given.splits) splits.emplace(given.splits, given.splits + given.split_count);
  answer = given.answer;
  receipt = given.receipt;
  reply_to = given.reply_to;
  needs_everyone = given.needs_everyone || !has(kAllowsJoinedRanks);
  context = given.context;
  allocate = given.allocate;
  is_cancelled = given.is_cancelled;
  is_awaited = given.is_awaited;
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
    calls_python |= caller == Caller::kPython && (has(kRowsMayDiffer) || !tensor.output);
  }
}

std::string Request::title() const {
  return text(kind_name(kind), name.empty() ? "" : " " + quote(name), peer_text(kind, root));
}

size_t Request::bytes() const {
  size_t total = 0;
  for (const Tensor& tensor : tensors) total += tensor.bytes;
  return total;
}

char* Request::allocate_output(size_t index, int64_t rows, int64_t first_row, size_t size) {
  if (!allocate) return nullptr;  // a join placeholder has no output
  char* output = static_cast<char*>(allocate(context, index, rows, first_row, size));
  if (!output && size > 0) missing_memory = size;
  return output;
}

void Request::validate() const {
  if (name.size() > kMaxKeyBytes) {
    throw Error(HVDTF_INVALID, "the name has ", name.size(), " bytes; the limit is ", kMaxKeyBytes);
  }
  if (!std::isfinite(prescale) || !std::isfinite(postscale)) {
    throw Error(HVDTF_INVALID, "scale factors must be finite, not ", prescale, " and ", postscale);
  }
  if (has(kReduces) && is_bitwise(reduction) && (prescale != 1 || postscale != 1)) {
    throw Error(HVDTF_INVALID, reduction_info(reduction).name, " cannot be scaled by ", prescale,
                " and ", postscale);
  }
  if (wire >= 0 && !is_half(checked_dtype(wire))) {
    throw Error(HVDTF_INVALID, "cannot compress to ", kDtypes[wire].name);
  }
  for (const Tensor& tensor : tensors) {
    if (on_gpu && tensor.dtype == kString) throw Error(HVDTF_INVALID, "a GPU holds no strings");
    if (has(kReduces)) check_reduction(tensor.dtype, reduction);
    if (tensor.dtype == kBool && (prescale != 1 || postscale != 1)) {
      throw Error(HVDTF_INVALID, "bool cannot be scaled by ", prescale, " and ", postscale);
    }
  }
}

}  // namespace hvdtf
