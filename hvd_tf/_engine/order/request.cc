#include "order/request.h"

#include <cmath>

#include "base/bounds.h"
#include "base/error.h"

namespace hvdtf {

const char* kind_name(hvdtf_kind kind) {
  static constexpr const char* kNames[] = {"allreduce", "broadcast", "allgather"};
  return kNames[kind];
}

void Request::assign(const hvdtf_request& given) {
  name.assign(given.key, given.key_bytes);
  origin = given.origin;
  kind = static_cast<hvdtf_kind>(given.kind);
  reduction = given.reduction;
  root = given.root;
  wire = given.wire;
  prescale = given.prescale;
  postscale = given.postscale;
  on_gpu = given.on_gpu;
  stream = given.stream;
  labels.assign(given.labels, given.labels + given.label_count);
  context = given.context;
  allocate = given.allocate;
  is_cancelled = given.is_cancelled;
  done = given.done;
  ticket = missing_memory = 0;
  tensors.resize(given.tensor_count);
  for (size_t i = 0; i < given.tensor_count; ++i) {
    const hvdtf_tensor& from = given.tensors[i];
    Tensor& tensor = tensors[i];
    tensor.dtype = checked_dtype(from.dtype);
    tensor.shape.assign(from.shape, from.shape + from.ndim);
    tensor.bytes = from.bytes;
    tensor.input = static_cast<const char*>(from.input);
    tensor.output = static_cast<char*>(from.output);
  }
}

std::string Request::title() const {
  return name.empty() ? kind_name(kind) : text(kind_name(kind), " ", quote(name));
}

void Request::validate(int size) const {
  if (name.size() > kMaxKeyBytes) {
    throw Error(HVDTF_INVALID, "the name has ", name.size(), " bytes; the limit is ", kMaxKeyBytes);
  }
  if (kind == HVDTF_BROADCAST && (root < 0 || root >= size)) {
    throw Error(HVDTF_INVALID, "root_rank is ", root, ", but the ranks are 0 to ", size - 1);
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
    if (on_gpu && tensor.dtype == kString) throw Error(HVDTF_INVALID, "a GPU holds no strings");
    if (kind == HVDTF_ALLREDUCE) check_reduction(tensor.dtype, reduction);
    if (tensor.dtype == kBool && (prescale != 1 || postscale != 1)) {
      throw Error(HVDTF_INVALID, "bool cannot be scaled by ", prescale, " and ", postscale);
    }
  }
}

}  // namespace hvdtf
