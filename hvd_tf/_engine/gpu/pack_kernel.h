// What one thread of the packing kernel does. It is plain C++, so that tests can run it on the
// CPU too. The includer defines HVDTF_DEVICE, float16_to_float and float_to_float16.
#pragma once

#include "gpu/pack_table.h"

namespace hvdtf::pack_kernel {

// How each type is stored, and the type in which it is scaled.
template <class T>
struct Plain {
  using Stored = T;
  using Value = T;
  static HVDTF_DEVICE T load(T stored) { return stored; }
  static HVDTF_DEVICE T store(T value) { return value; }
};

struct Half {
  using Stored = unsigned short;
  using Value = float;
  static HVDTF_DEVICE float load(Stored bits) { return float16_to_float(bits); }
  static HVDTF_DEVICE Stored store(float value) { return float_to_float16(value); }
};

struct Brain {
  using Stored = unsigned short;
  using Value = float;
  static HVDTF_DEVICE float load(Stored bits) {
    return __builtin_bit_cast(float, static_cast<unsigned>(bits) << 16);
  }
  static HVDTF_DEVICE Stored store(float value) {
    unsigned bits = __builtin_bit_cast(unsigned, value);
    return (value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

template <unsigned kBytes>
struct WordsOf {
  typedef unsigned Type __attribute__((vector_size(kBytes), may_alias));
};

// Lanes that are loaded and stored as one instruction. An array would end up in local memory.
template <class T, unsigned kCount>
struct Vector {
  using Words = typename WordsOf<sizeof(T) * kCount>::Type;

  HVDTF_DEVICE T get(unsigned lane) const {
    const unsigned word = words[lane * sizeof(T) / 4];
    if constexpr (sizeof(T) == 8) {
      return __builtin_bit_cast(T, word | static_cast<unsigned long>(words[lane * 2 + 1]) << 32);
    } else if constexpr (sizeof(T) == 4) {
      return __builtin_bit_cast(T, word);
    } else {
      return static_cast<T>(word >> lane * sizeof(T) % 4 * 8);
    }
  }

  // The lane must still be zero.
  HVDTF_DEVICE void set(unsigned lane, T value) {
    if constexpr (sizeof(T) == 8) {
      words[lane * 2] = __builtin_bit_cast(unsigned long, value);
      words[lane * 2 + 1] = __builtin_bit_cast(unsigned long, value) >> 32;
    } else if constexpr (sizeof(T) == 4) {
      words[lane] = __builtin_bit_cast(unsigned, value);
    } else {
      words[lane * sizeof(T) / 4] |= static_cast<unsigned>(value) << lane * sizeof(T) % 4 * 8;
    }
  }

  Words words = {};
};

template <class From, class To, bool kScales>
HVDTF_DEVICE void move_tile(const Table& table, const Item& item, unsigned tile, unsigned thread) {
  using In = typename From::Stored;
  using Out = typename To::Stored;
  using Value = decltype(typename From::Value() + typename To::Value());
  constexpr unsigned kLanes = 16 / (sizeof(In) > sizeof(Out) ? sizeof(In) : sizeof(Out));
  constexpr unsigned kTile = kLanes * kThreads * kVectorsPerThread;
  using InVector = Vector<In, kLanes>;
  using OutVector = Vector<Out, kLanes>;

  const Value factor = table.factor, divisor = table.divisor;
  auto cast = [=](In stored) {
    Value value = From::load(stored);
    return To::store(kScales ? value * factor / divisor : value);
  };
  const In* from = reinterpret_cast<const In*>(item.from) + tile * kTile;
  Out* to = reinterpret_cast<Out*>(item.to) + tile * kTile;
  const unsigned count = item.count - tile * kTile < kTile ? item.count - tile * kTile : kTile;
  const bool is_aligned = reinterpret_cast<unsigned long>(from) % sizeof(InVector) == 0 &&
                          reinterpret_cast<unsigned long>(to) % sizeof(OutVector) == 0;
  const unsigned vectors = is_aligned ? count / kLanes : 0;

  InVector loaded[kVectorsPerThread] = {};
#pragma GCC unroll 4
  for (unsigned k = 0; k < kVectorsPerThread; ++k) {
    unsigned i = thread + k * kThreads;
    if (i < vectors) loaded[k].words = reinterpret_cast<const typename InVector::Words*>(from)[i];
  }
#pragma GCC unroll 4
  for (unsigned k = 0; k < kVectorsPerThread; ++k) {
    OutVector result;
#pragma GCC unroll 16
    for (unsigned lane = 0; lane < kLanes; ++lane) result.set(lane, cast(loaded[k].get(lane)));
    unsigned i = thread + k * kThreads;
    if (i < vectors) reinterpret_cast<typename OutVector::Words*>(to)[i] = result.words;
  }
  for (unsigned i = vectors * kLanes + thread; i < count; i += kThreads) to[i] = cast(from[i]);
}

HVDTF_DEVICE void run_thread(const Table& table, unsigned block, unsigned thread) {
  unsigned low = 0;
  for (unsigned high = table.item_count; high - low > 1;) {
    unsigned middle = (low + high) / 2;
    if (table.items[middle].first_block <= block) {
      low = middle;
    } else {
      high = middle;
    }
  }
  const Item item = table.items[low];
  const unsigned tile = block - item.first_block;
  const bool scales = table.factor != 1 || table.divisor != 1;

  using Byte = Plain<unsigned char>;
  using Float = Plain<float>;
  using Double = Plain<double>;
  if (table.from == kByte) return move_tile<Byte, Byte, false>(table, item, tile, thread);
#define HVDTF_CAST(from_type, From, to_type, To)                           \
  if (table.from == from_type && table.to == to_type) {                    \
    return scales ? move_tile<From, To, true>(table, item, tile, thread)   \
                  : move_tile<From, To, false>(table, item, tile, thread); \
  }
#define HVDTF_HALF_CASTS(type, Class)       \
  HVDTF_CAST(type, Class, type, Class)      \
  HVDTF_CAST(kFloat32, Float, type, Class)  \
  HVDTF_CAST(type, Class, kFloat32, Float)  \
  HVDTF_CAST(kFloat64, Double, type, Class) \
  HVDTF_CAST(type, Class, kFloat64, Double)
  HVDTF_CAST(kFloat32, Float, kFloat32, Float)
  HVDTF_CAST(kFloat64, Double, kFloat64, Double)
  HVDTF_HALF_CASTS(kFloat16, Half)
  HVDTF_HALF_CASTS(kBfloat16, Brain)
#undef HVDTF_HALF_CASTS
#undef HVDTF_CAST
}

}  // namespace hvdtf::pack_kernel
