// The tables of dtypes and reductions, which drive the kernels and the checks.
#pragma once

#include <complex>
#include <cstdint>

#include "hvdtf.h"

namespace hvdtf {

struct Float16 {
  uint16_t bits;
};
struct Bfloat16 {
  uint16_t bits;
};

enum class Family { kBool, kInteger, kFloat, kComplex, kString };

// X(identifier, name, C++ type, family)
#define HVDTF_DTYPES(X)                                        \
  X(kBool, "bool", uint8_t, kBool)                             \
  X(kInt8, "int8", int8_t, kInteger)                           \
  X(kUint8, "uint8", uint8_t, kInteger)                        \
  X(kInt16, "int16", int16_t, kInteger)                        \
  X(kUint16, "uint16", uint16_t, kInteger)                     \
  X(kInt32, "int32", int32_t, kInteger)                        \
  X(kUint32, "uint32", uint32_t, kInteger)                     \
  X(kInt64, "int64", int64_t, kInteger)                        \
  X(kUint64, "uint64", uint64_t, kInteger)                     \
  X(kFloat16, "float16", Float16, kFloat)                      \
  X(kBfloat16, "bfloat16", Bfloat16, kFloat)                   \
  X(kFloat32, "float32", float, kFloat)                        \
  X(kFloat64, "float64", double, kFloat)                       \
  X(kComplex64, "complex64", std::complex<float>, kComplex)    \
  X(kComplex128, "complex128", std::complex<double>, kComplex) \
  X(kString, "string", uint8_t, kString)

enum Dtype {
#define X(id, name, type, family) id,
  HVDTF_DTYPES(X) kDtypeCount
#undef X
};

struct DtypeInfo {
  const char* name;
  size_t size;
  Family family;
};

inline constexpr DtypeInfo kDtypes[] = {
#define X(id, name, type, family) {name, sizeof(type), Family::family},
    HVDTF_DTYPES(X)
#undef X
};

struct ReductionInfo {
  hvdtf_reduction code;
  const char* name;
  bool takes_bool;
  bool takes_complex;
};

inline constexpr ReductionInfo kReductions[] = {
    {HVDTF_AVERAGE, "Average", false, true},
    {HVDTF_SUM, "Sum", false, true},
    {HVDTF_MIN, "Min", true, false},
    {HVDTF_MAX, "Max", true, false},
    {HVDTF_PRODUCT, "Product", true, true},
    {HVDTF_ADASUM, "Adasum", false, false},
    {HVDTF_BITWISEAND, "BitwiseAnd", true, false},
    {HVDTF_BITWISEOR, "BitwiseOr", true, false},
    {HVDTF_BITWISEXOR, "BitwiseXor", true, false},
};

inline bool is_bitwise(int reduction) {
  return reduction >= HVDTF_BITWISEAND && reduction <= HVDTF_BITWISEXOR;
}
inline bool is_half(Dtype dtype) { return dtype == kFloat16 || dtype == kBfloat16; }

// These throw HVDTF_INVALID.
Dtype checked_dtype(int code);
const ReductionInfo& reduction_info(int code);
void check_reduction(Dtype dtype, int reduction);

}  // namespace hvdtf
