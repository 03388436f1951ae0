#include "kernels/reduce.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <type_traits>

#include "kernels/arithmetic.h"
#include "kernels/cpu.h"

#if defined(__clang__)
#define HVDTF_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define HVDTF_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace hvdtf {
namespace {

// Elements in flight at once: few enough to stay in the first-level cache.
constexpr size_t kBlock = 512;

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, Bfloat16>;
template <class T>
using Accumulator = std::conditional_t<kIsHalf<T>, float, T>;

// A source's values, ready to combine: where they are, or else in the scratch block.
template <class T, class A>
const A* load(const T* source, double prescale, A* scratch, size_t count) {
  const A* values = scratch;
  if constexpr (kIsHalf<T>) {
    widen(source, scratch, count);
  } else {
    values = source;
  }
  if (prescale == 1) return values;
  HVDTF_INDEPENDENT
  for (size_t i = 0; i < count; ++i) scratch[i] = scale(values[i], prescale, 1);
  return scratch;
}

template <class T, class Combine>
void reduce_as(const Formula formula, const char* const* sources, int source_count, T* output,
               size_t first, size_t end) {
  using A = Accumulator<T>;
  const bool scales = formula.postscale != 1 || formula.divisor != 1;
  auto factor = [&](int k) {
    return formula.prescale * (formula.weights ? formula.weights[k] : 1);
  };
  A so_far[kBlock], scratch[kBlock];
  for (size_t at = first; at < end; at += kBlock) {
    const size_t count = std::min(kBlock, end - at);
    auto source = [&](int k) { return reinterpret_cast<const T*>(sources[k]) + at; };
    A* result = so_far;
    if constexpr (!kIsHalf<T>) result = output + at;

    const A* left = load(source(0), factor(0), so_far, count);
    for (int k = 1; k < source_count; ++k) {
      const A* right = load(source(k), factor(k), scratch, count);
      A* to = k + 1 == source_count ? result : so_far;
      HVDTF_INDEPENDENT
      for (size_t i = 0; i < count; ++i) to[i] = Combine()(left[i], right[i]);
      left = to;
    }
    if (scales) {
      HVDTF_INDEPENDENT
      for (size_t i = 0; i < count; ++i) {
        result[i] = scale(left[i], formula.postscale, formula.divisor);
      }
    } else if (left != result) {
      std::copy_n(left, count, result);
    }
    if constexpr (kIsHalf<T>) narrow(result, output + at, count);
  }
}

template <class T>
void reduce_dtype(const Formula& formula, const char* const* sources, int source_count,
                  char* output, Range bytes) {
  auto run = [&](auto combine) {
    vectorized([&] {
      reduce_as<T, decltype(combine)>(formula, sources, source_count, reinterpret_cast<T*>(output),
                                      bytes.begin / sizeof(T), bytes.end / sizeof(T));
    });
  };
  if constexpr (std::is_arithmetic_v<Accumulator<T>>) {
    if (formula.reduction == HVDTF_MIN) return run(Smaller());
    if (formula.reduction == HVDTF_MAX) return run(Larger());
  }
  if constexpr (std::is_integral_v<T>) {
    if (formula.reduction == HVDTF_BITWISEAND) return run(std::bit_and<T>());
    if (formula.reduction == HVDTF_BITWISEOR) return run(std::bit_or<T>());
    if (formula.reduction == HVDTF_BITWISEXOR) return run(std::bit_xor<T>());
  }
  formula.reduction == HVDTF_PRODUCT ? run(Multiply()) : run(Add());
}

template <class Half>
void compress(Dtype wide, const char* from, Half* to, size_t total) {
  if (wide == kFloat32) return narrow(reinterpret_cast<const float*>(from), to, total);
  float block[kBlock];
  for (size_t at = 0; at < total; at += kBlock) {
    size_t count = std::min(kBlock, total - at);
    std::copy_n(reinterpret_cast<const double*>(from) + at, count, block);
    narrow(block, to + at, count);
  }
}

template <class Half>
void decompress(const Half* from, Dtype wide, char* to, size_t total) {
  if (wide == kFloat32) return widen(from, reinterpret_cast<float*>(to), total);
  float block[kBlock];
  for (size_t at = 0; at < total; at += kBlock) {
    size_t count = std::min(kBlock, total - at);
    widen(from + at, block, count);
    std::copy_n(block, count, reinterpret_cast<double*>(to) + at);
  }
}

}  // namespace

void reduce(const Formula& formula, const char* const* sources, int source_count, char* output,
            size_t count, char* streamed_copy) {
  static constexpr decltype(&reduce_dtype<float>) kKernels[] = {
#define X(id, name, type, family) reduce_dtype<type>,
      HVDTF_DTYPES(X)
#undef X
  };
  const Range done = sum_in_one_pass(formula, sources, source_count, output, count, streamed_copy);
  for (Range rest : {Range{0, done.begin}, Range{done.end, count * kDtypes[formula.dtype].size}}) {
    if (rest.size() == 0) continue;
    kKernels[formula.dtype](formula, sources, source_count, output, rest);
    if (streamed_copy) stream(output + rest.begin, streamed_copy + rest.begin, rest.size());
  }
}

void convert(Dtype from_dtype, const char* from, Dtype to_dtype, char* to, size_t count) {
  if (from_dtype == to_dtype) {
    std::memcpy(to, from, count * kDtypes[to_dtype].size);
  } else if (to_dtype == kFloat16) {
    compress(from_dtype, from, reinterpret_cast<Float16*>(to), count);
  } else if (to_dtype == kBfloat16) {
    compress(from_dtype, from, reinterpret_cast<Bfloat16*>(to), count);
  } else if (from_dtype == kFloat16) {
    decompress(reinterpret_cast<const Float16*>(from), to_dtype, to, count);
  } else if (from_dtype == kBfloat16) {
    decompress(reinterpret_cast<const Bfloat16*>(from), to_dtype, to, count);
  } else if (from_dtype == kFloat32) {
    std::copy_n(reinterpret_cast<const float*>(from), count, reinterpret_cast<double*>(to));
  } else {
    std::copy_n(reinterpret_cast<const double*>(from), count, reinterpret_cast<float*>(to));
  }
}

}  // namespace hvdtf
