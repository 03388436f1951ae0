// The arithmetic. Each element's result depends only on that element of each source, in order,
// so it is the same however a tensor is cut into chunks.
#pragma once

#include <cstddef>

#include "util/dtypes.h"

namespace hvdtf {

// output = combine(source * prescale, ...) * postscale / divisor
//
// Half types are combined in float32. Integers wrap, and each scaling truncates toward zero.
struct Formula {
  Dtype dtype;
  int reduction;
  double prescale;
  double postscale;
  int divisor;
};

// With several hosts, a formula is applied in two stages: within each host, then between them.
// Half types divide in the first, or a host's sum could overflow where the average would not.
inline Formula within_host(Formula formula) {
  formula.postscale = 1;
  if (!is_half(formula.dtype)) formula.divisor = 1;
  return formula;
}

inline Formula between_hosts(Formula formula) {
  formula.prescale = 1;
  if (is_half(formula.dtype)) formula.divisor = 1;
  return formula;
}

// The output may be one of the sources, but must not overlap them in any other way. If
// `streamed_copy` is set, it gets the output too, past the caches.
void reduce(const Formula& formula, const char* const* sources, int source_count, char* output,
            size_t count, char* streamed_copy = nullptr);

// Copies, or casts between float32 and float64, or between either and a half type.
void convert(Dtype from_dtype, const char* from, Dtype to_dtype, char* to, size_t count);

}  // namespace hvdtf
