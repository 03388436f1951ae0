#include "kernels/cpu.h"

#include <cmath>
#include <cstdlib>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace hvdtf {
namespace {

template <class To, class From>
To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

float to_float(Float16 half) {
  uint32_t sign = (half.bits & 0x8000u) << 16, exponent = half.bits >> 10 & 31;
  uint32_t fraction = half.bits & 1023;
  if (exponent == 0) return bits_as<float>(sign | bits_as<uint32_t>(fraction * 0x1p-24f));
  return bits_as<float>(sign | (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
}

Float16 to_float16(float value) {
  uint32_t bits = bits_as<uint32_t>(std::fabs(value)), half;
  if (std::isnan(value)) {
    half = 0x7e00 | (bits >> 13 & 1023);
  } else if (std::fabs(value) >= 65520.f) {
    half = 0x7c00;
  } else if (std::fabs(value) < 0x1p-14f) {
    half = static_cast<uint32_t>(std::nearbyint(std::fabs(value) * 0x1p24f));
  } else {
    half = ((bits + 0xfff + (bits >> 13 & 1)) >> 13) - (112 << 10);
  }
  return {static_cast<uint16_t>(half | std::signbit(value) << 15)};
}

// Both return how many elements they have converted.
#if defined(__x86_64__)
HVDTF_VECTOR_CODE size_t widen_vectors(const Float16* from, float* to, size_t count) {
  size_t i = 0;
  for (; i + 8 <= count; i += 8) {
    __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i));
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(halves));
  }
  return i;
}

HVDTF_VECTOR_CODE size_t narrow_vectors(const float* from, Float16* to, size_t count) {
  size_t i = 0;
  for (; i + 8 <= count; i += 8) {
    __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
  }
  return i;
}

// The processor's own prefetcher stops at the end of each page.
void prefetch_next_page(const char* address) { __builtin_prefetch(address + kPageBytes, 0, 2); }

constexpr size_t kLine = 64;

// The offsets of a buffer's whole cache lines, which are all that can be streamed. There are none
// without vector code, or if they are so few that the fence would cost more than it saves.
Range whole_lines(const char* buffer, size_t bytes) {
  if (bytes < 8192 || !has_vector_code()) return {0, 0};
  const size_t first = -reinterpret_cast<uintptr_t>(buffer) % kLine;
  return {first, first + (bytes - first) / kLine * kLine};
}

HVDTF_VECTOR_CODE void stream_lines(const char* from, char* to, Range lines) {
  for (size_t at = lines.begin; at < lines.end; at += kLine) {
    prefetch_next_page(from + at);
    auto source = reinterpret_cast<const __m256i*>(from + at);
    auto target = reinterpret_cast<__m256i*>(to + at);
    for (int i = 0; i < 2; ++i) _mm256_stream_si256(target + i, _mm256_loadu_si256(source + i));
  }
  _mm_sfence();  // no atomic orders these stores
}

HVDTF_VECTOR_CODE void sum_lines(const Formula& formula, const char* const* sources,
                                 int source_count, char* output, char* streamed_copy, Range lines) {
  const char *const first = sources[0], *const second = sources[1];
  const float factor = formula.postscale, divisor = formula.divisor, reciprocal = 1 / divisor;
  const bool scales = formula.postscale != 1 || formula.divisor != 1;
  const bool is_reciprocal_exact = (formula.divisor & (formula.divisor - 1)) == 0;
  for (size_t at = lines.begin; at < lines.end; at += kLine) {
    auto line_of = [&](const char* source) {
      prefetch_next_page(source + at);
      return reinterpret_cast<const float*>(source + at);
    };
    const float *a = line_of(first), *b = line_of(second);
    __m256 sums[2];
    for (int i = 0; i < 2; ++i) sums[i] = _mm256_loadu_ps(a + 8 * i) + _mm256_loadu_ps(b + 8 * i);
    for (int k = 2; k < source_count; ++k) {
      const float* line = line_of(sources[k]);
      for (int i = 0; i < 2; ++i) sums[i] += _mm256_loadu_ps(line + 8 * i);
    }
    for (int i = 0; i < 2; ++i) {
      __m256 sum = sums[i];
      if (scales) sum = is_reciprocal_exact ? sum * factor * reciprocal : sum * factor / divisor;
      _mm256_storeu_ps(reinterpret_cast<float*>(output + at) + 8 * i, sum);
      if (streamed_copy)
        _mm256_stream_ps(reinterpret_cast<float*>(streamed_copy + at) + 8 * i, sum);
    }
  }
  if (streamed_copy) _mm_sfence();
}

// Every processor with AVX2 has F16C.
bool processor_has_vectors() { return __builtin_cpu_supports("avx2"); }
#else
size_t widen_vectors(const Float16*, float*, size_t) { return 0; }
size_t narrow_vectors(const float*, Float16*, size_t) { return 0; }
bool processor_has_vectors() { return false; }
#endif

}  // namespace

#if defined(__x86_64__)
// fesetenv would also reload the x87's state, which is slow and unused.
ExactArithmetic::ExactArithmetic() : saved_(_mm_getcsr()) { _mm_setcsr(_MM_MASK_MASK); }
ExactArithmetic::~ExactArithmetic() { _mm_setcsr(saved_); }

void stream(const char* from, char* to, size_t bytes) {
  const Range lines = whole_lines(to, bytes);
  std::memcpy(to, from, lines.begin);
  if (lines.size() > 0) stream_lines(from, to, lines);
  std::memcpy(to + lines.end, from + lines.end, bytes - lines.end);
}

Range sum_in_one_pass(const Formula& formula, const char* const* sources, int source_count,
                      char* output, size_t count, char* streamed_copy) {
  const bool is_sum = formula.reduction == HVDTF_SUM || formula.reduction == HVDTF_AVERAGE;
  if (!is_sum || formula.dtype != kFloat32 || formula.prescale != 1 || source_count < 2) {
    return {0, 0};
  }
  const Range lines = whole_lines(streamed_copy ? streamed_copy : output, count * sizeof(float));
  // In a misaligned tensor, the lines would begin inside an element.
  if (lines.size() == 0 || lines.begin % sizeof(float) != 0) return {0, 0};
  sum_lines(formula, sources, source_count, output, streamed_copy, lines);
  return lines;
}
#else
void stream(const char* from, char* to, size_t bytes) { std::memcpy(to, from, bytes); }
Range sum_in_one_pass(const Formula&, const char* const*, int, char*, size_t, char*) {
  return {0, 0};
}

ExactArithmetic::ExactArithmetic() {
  std::fegetenv(&saved_);
  std::fesetenv(FE_DFL_ENV);
}
ExactArithmetic::~ExactArithmetic() { std::fesetenv(&saved_); }
#endif

bool has_vector_code() {
  // The variable lets tests compare the two paths on one machine.
  static const bool has = processor_has_vectors() && !std::getenv("_HVD_TF_BASELINE_CPU");
  return has;
}

const char* vector_instructions() { return has_vector_code() ? "AVX2 and F16C" : "baseline"; }

void widen(const Float16* from, float* to, size_t count) {
  size_t i = has_vector_code() ? widen_vectors(from, to, count) : 0;
  for (; i < count; ++i) to[i] = to_float(from[i]);
}

void narrow(const float* from, Float16* to, size_t count) {
  size_t i = has_vector_code() ? narrow_vectors(from, to, count) : 0;
  for (; i < count; ++i) to[i] = to_float16(from[i]);
}

void widen(const Bfloat16* from, float* to, size_t count) {
  vectorized([=] {
    for (size_t i = 0; i < count; ++i) to[i] = bits_as<float>(uint32_t{from[i].bits} << 16);
  });
}

void narrow(const float* from, Bfloat16* to, size_t count) {
  vectorized([=] {
    for (size_t i = 0; i < count; ++i) {
      uint32_t bits = bits_as<uint32_t>(from[i]);
      bits = from[i] != from[i] ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
      to[i].bits = static_cast<uint16_t>(bits >> 16);
    }
  });
}

}  // namespace hvdtf
