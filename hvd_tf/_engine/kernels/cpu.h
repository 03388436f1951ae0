// Everything that depends on the processor. Vector code is chosen at run time, because the
// machine that builds is often not the one that runs. Every choice gives the same bits.
#pragma once

#include <cfenv>
#include <cstddef>
#include <cstring>

#include "kernels/reduce.h"
#include "util/range.h"

#if defined(__x86_64__)
#define HVDTF_VECTOR_CODE __attribute__((target("avx2,f16c"), flatten))
#else
#define HVDTF_VECTOR_CODE __attribute__((flatten))
#endif

namespace hvdtf {

// Whether functions marked HVDTF_VECTOR_CODE may run.
bool has_vector_code();
const char* vector_instructions();

// Runs the loops of a function object, compiled for the best instructions that we have here.
template <class Loops>
HVDTF_VECTOR_CODE void run_as_vector_code(const Loops& loops) {
  loops();
}
template <class Loops>
void vectorized(const Loops& loops) {
  has_vector_code() ? run_as_vector_code(loops) : loops();
}

// While it lasts, this thread keeps denormals, which frameworks' threads flush to zero.
class ExactArithmetic {
 public:
  ExactArithmetic();
  ExactArithmetic(const ExactArithmetic&) = delete;
  ~ExactArithmetic();

 private:
#if defined(__x86_64__)
  unsigned saved_;
#else
  std::fenv_t saved_;
#endif
};

constexpr size_t kPageBytes = 4096;

// From this size on, an output would leave the cache before anyone reads it.
constexpr size_t kStreamedBytes = 4 << 20;
// Copies past the caches, which saves reading the lines that it overwrites.
void stream(const char* from, char* to, size_t bytes);

// Copies one part of an output of `whole` bytes.
inline void write_out(const char* from, char* to, size_t bytes, size_t whole) {
  whole >= kStreamedBytes ? stream(from, to, bytes) : void(std::memcpy(to, from, bytes));
}

// Asks for a line of each page, so that the processor translates their addresses side by side.
// A copy would stop for each in turn.
inline void prefetch_pages(const char* memory, size_t bytes) {
  for (size_t at = 0; at < bytes; at += kPageBytes) __builtin_prefetch(memory + at, 0, 2);
}

// The part of reduce() that can take one pass, in which reads and writes overlap: whole cache
// lines of a sum of float32. Returns the bytes that it has done, which may be none.
Range sum_in_one_pass(const Formula& formula, const char* const* sources, int source_count,
                      char* output, size_t count, char* streamed_copy);

void widen(const Float16* from, float* to, size_t count);
void widen(const Bfloat16* from, float* to, size_t count);
// These round to the nearest, with ties to even.
void narrow(const float* from, Float16* to, size_t count);
void narrow(const float* from, Bfloat16* to, size_t count);

}  // namespace hvdtf
