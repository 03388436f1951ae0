// What the reductions mean for one element.
#pragma once

#include <algorithm>
#include <complex>
#include <cstdint>
#include <type_traits>

namespace hvdtf {

// Unsigned and at least as wide as int, so that overflow wraps instead of being undefined.
template <class T>
auto wrapping(T value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<std::make_unsigned_t<decltype(+value)>>(value);
  } else {
    return value;
  }
}

struct Add {
  template <class T>
  T operator()(T a, T b) const {
    return static_cast<T>(wrapping(a) + wrapping(b));
  }
};

struct Multiply {
  template <class T>
  T operator()(T a, T b) const {
    return static_cast<T>(wrapping(a) * wrapping(b));
  }
};

// A NaN on any rank wins, as in NumPy.
struct Smaller {
  template <class T>
  T operator()(T a, T b) const {
    return (a < b) | (a != a) ? a : b;
  }
};

struct Larger {
  template <class T>
  T operator()(T a, T b) const {
    return (a > b) | (a != a) ? a : b;
  }
};

// Divides rather than multiply by a reciprocal, so that an exact quotient comes out exact.
template <class T>
T scale(T value, double factor, int divisor) {
  if constexpr (std::is_integral_v<T>) {
    using Wide = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
    if (factor == 1) return static_cast<T>(static_cast<Wide>(value) / static_cast<Wide>(divisor));
    double scaled = std::clamp(static_cast<double>(value) * factor / divisor, -0x1p126, 0x1p126);
    return static_cast<T>(static_cast<__int128>(scaled));
  } else {
    using Real = decltype(std::abs(value));
    return value * static_cast<Real>(factor) / static_cast<Real>(divisor);
  }
}

}  // namespace hvdtf
