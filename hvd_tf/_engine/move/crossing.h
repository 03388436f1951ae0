#pragma once

#include <algorithm>
#include <vector>

#include "base/transfers.h"

namespace hvdtf {

struct Range {
  size_t size() const { return end > begin ? end - begin : 0; }
  Range within(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }

  size_t begin;
  size_t end;
};

// One of `parts` nearly equal slices, cut on cache lines and therefore between elements.
inline Range slice_of(size_t bytes, int part, int parts) {
  size_t lines = (bytes + 63) / 64;
  return {std::min(bytes, lines * part / parts * 64),
          std::min(bytes, lines * (part + 1) / parts * 64)};
}

// One chunk's way across the network, as seen by a leader. Each slice of the chunk has an owner,
// which collects it and then hands it to the others. With two hosts or few bytes, every host
// owns the whole chunk, which saves the second half.
class Crossing {
 public:
  Crossing(const Channel& channel, const Fault& fault)
      : topology_(channel.topology), fault_(fault), transfers_(channel) {}

  // For a reduction: owners get every host's version of their slice. `turn` rotates the owners.
  void start_reduction(char* chunk, size_t bytes, uint64_t turn);
  // For copying: each host has filled one range of the chunk.
  void start_copy(char* chunk, size_t bytes, uint64_t turn, const std::vector<Range>& filled);

  void wait() { transfers_.wait(fault_); }
  Range own_slice() const { return slice(topology_.host); }
  // After start_reduction and wait: where a host's version of a place in own_slice() is.
  const char* version(int host, size_t offset) const;
  void hand_out();

 private:
  void choose_owners(char* chunk, size_t bytes, uint64_t turn);
  Range slice(int host) const;

  const Topology& topology_;
  const Fault& fault_;
  Transfers transfers_;
  char* chunk_ = nullptr;
  size_t bytes_ = 0;
  int owners_ = 0;  // 0 when every host owns everything
  int first_owner_ = 0;
  std::vector<char> versions_;
};

}  // namespace hvdtf
