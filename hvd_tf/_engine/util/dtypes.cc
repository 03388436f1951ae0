#include "util/dtypes.h"

#include "util/error.h"

namespace hvdtf {

Dtype checked_dtype(int code) {
  if (code < 0 || code >= kDtypeCount) throw Error(HVDTF_INVALID, "unknown dtype code ", code);
  return static_cast<Dtype>(code);
}

const ReductionInfo& reduction_info(int code) {
  for (const ReductionInfo& info : kReductions) {
    if (info.code == code) return info;
  }
  throw Error(HVDTF_INVALID,
              "op must be Average, Sum, Adasum, Min, Max, Product, BitwiseAnd, BitwiseOr or "
              "BitwiseXor, not ",
              code);
}

void check_reduction(Dtype dtype, int reduction) {
  const ReductionInfo& info = reduction_info(reduction);
  Family family = kDtypes[dtype].family;
  const char* advice = nullptr;
  if (family == Family::kString) advice = "Use allgather or broadcast.";
  if (family == Family::kBool && !info.takes_bool) {
    advice = "Use Min for all, Max for any, or cast to an integer to count.";
  }
  if (family == Family::kComplex && !info.takes_complex) advice = "Complex numbers have no order.";
  if (reduction == HVDTF_ADASUM && family != Family::kFloat) advice = "It takes real floats.";
  if (is_bitwise(reduction) && family != Family::kInteger && family != Family::kBool) {
    advice = "It takes integers and bool.";
  }
  if (advice) {
    throw Error(HVDTF_INVALID, info.name, " does not apply to ", kDtypes[dtype].name, ". ", advice);
  }
}

}  // namespace hvdtf
