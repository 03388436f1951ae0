// The limits that docs/limits.md states.
#pragma once

#include <cstddef>

namespace hvdtf {

constexpr size_t kMaxKeyBytes = 4096;
constexpr size_t kMaxPending = 65536;
constexpr int kMaxRanksPerHost = 256;

}  // namespace hvdtf
