#include "order/request.h"

#include <cmath>

#include "base/bounds.h"
#include "base/error.h"

namespace hvdtf {

const char* kind_name(hvdtf_kind kind) {
  static constexpr const char* kNames[] = {"allreduce", "broadcast", "allgather"};
  return kNames[kind];
}

Request::Request(const hvdtf_request& given)
    : name(given.key, given.key_bytes),
      origin(given.origin),
      kind(static_cast<hvdtf_kind>(given.kind)),
      reduction(given.reduction),
      root(given.root),
      wire(given.wire),
      prescale(given.prescale),
      postscale(given.postscale),
      labels(given.labels, given.labels + given.label_count),
      context(given.context),
      allocate(given.allocate),
      is_cancelled(given.is_cancelled),
      done(given.done) {
  tensors.reserve(given.tensor_count);
  for (size_t i = 0; i < given.tensor_count; ++i) {
    const hvdtf_tensor& tensor = given.tensors[i];
    tensors.push_back({checked_dtype(tensor.dtype),
                       {tensor.shape, tensor.shape + tensor.ndim},
                       tensor.bytes,
                       static_cast<const char*>(tensor.input),
                       static_cast<char*>(tensor.output)});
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
    if (kind == HVDTF_ALLREDUCE) check_reduction(tensor.dtype, reduction);
    if (tensor.dtype == kBool && (prescale != 1 || postscale != 1)) {
      throw Error(HVDTF_INVALID, "bool cannot be scaled by ", prescale, " and ", postscale);
    }
  }
}

}  // namespace hvdtf
