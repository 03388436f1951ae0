#pragma once

#include <algorithm>
#include <cstddef>

namespace hvdtf {

// Offsets in bytes, from `begin` up to `end`.
struct Range {
  size_t size() const { return end > begin ? end - begin : 0; }
  Range within(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  // One of `parts` nearly equal slices, cut on cache lines and therefore between elements.
  Range slice(int part, int parts) const {
    const size_t lines = (size() + 63) / 64;
    return within({begin + lines * part / parts * 64, begin + lines * (part + 1) / parts * 64});
  }

  size_t begin;
  size_t end;
};

// Rounds up, so that whatever follows is aligned for any dtype.
constexpr size_t aligned(size_t bytes) { return (bytes + 15) / 16 * 16; }

// How many of `total` bytes lie in the piece that starts at `first` and holds at most `most`.
inline size_t piece_size(size_t total, size_t first, size_t most) {
  return Range{first, first + most}.within({0, total}).size();
}

}  // namespace hvdtf
