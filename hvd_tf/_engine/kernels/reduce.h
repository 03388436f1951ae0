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
  const int* weights = nullptr;  // for half types: a further factor for each source
};

// With several hosts, a formula is applied in two stages: within each host, then between them.
// In an average of half types, each host gives its own mean, which is weighted by its ranks. A sum
// could overflow on the way, and a share of the job's mean could round to zero.
inline Formula within_host(Formula formula, int ranks) {
  formula.postscale = 1;
  formula.divisor = is_half(formula.dtype) && formula.divisor != 1 ? ranks : 1;
  return formula;
}

inline Formula between_hosts(Formula formula, const int* ranks_of_sources) {
  formula.prescale = 1;
  if (is_half(formula.dtype) && formula.divisor != 1) formula.weights = ranks_of_sources;
  return formula;
}

// Between hosts, but not yet between all: the result stands for `ranks`, as one host's would.
inline Formula within_block(Formula formula, const int* ranks_of_sources, int ranks) {
  return within_host(between_hosts(formula, ranks_of_sources), ranks);
}

// The output may be one of the sources, but must not overlap them in any other way. If
// `streamed_copy` is set, it gets the output too, past the caches.
void reduce(const Formula& formula, const char* const* sources, int source_count, char* output,
            size_t count, char* streamed_copy = nullptr);

// Copies, or casts between float32 and float64, or between either and a half type.
void convert(Dtype from_dtype, const char* from, Dtype to_dtype, char* to, size_t count);

}  // namespace hvdtf
