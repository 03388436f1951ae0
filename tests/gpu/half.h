// The compiler's own half type, as a check on ours.
#pragma once

inline float float16_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

inline unsigned short float_to_float16(float value) {
  return __builtin_bit_cast(unsigned short, static_cast<_Float16>(value));
}
