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
  // For a few lines, the fence would cost more than it saves.
  size_t at = bytes < 8192 ? bytes : -reinterpret_cast<uintptr_t>(to) % 64;
  std::memcpy(to, from, at);
  for (; at + 64 <= bytes; at += 64) {
    auto source = reinterpret_cast<const __m128i*>(from + at);
    auto target = reinterpret_cast<__m128i*>(to + at);
    for (int i = 0; i < 4; ++i) _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
  }
  std::memcpy(to + at, from + at, bytes - at);
  _mm_sfence();  // no atomic orders these stores
}
#else
void stream(const char* from, char* to, size_t bytes) { std::memcpy(to, from, bytes); }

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
