// A checksum that runs at the speed of memory, since every sharded step takes one of each weight.
#pragma once

#include <cstdint>
#include <cstring>

namespace hvdtf_shim {

class Checksum {
 public:
  void add(const char* data, size_t bytes) {
    Checksum local = *this;  // stays in registers, which `data` cannot alias
    uint64_t pair[2];
    for (; bytes >= sizeof pair; data += sizeof pair, bytes -= sizeof pair) {
      __builtin_prefetch(data + 4096, 0, 2);  // the processor's own prefetcher stops at each page
      std::memcpy(pair, data, sizeof pair);
      local.add_pair(pair);
    }
    pair[0] = pair[1] = 0;
    if (bytes > 0) std::memcpy(pair, data, bytes);
    local.add_pair(pair);
    *this = local;
  }

  int64_t value() const { return sum_; }

 private:
  // Each position has a salt of its own, so the same elements in another order give another sum.
  void add_pair(const uint64_t pair[2]) {
    salt_ += 0x9e3779b97f4a7c15;
    const auto product = static_cast<unsigned __int128>(pair[0] ^ salt_) * (pair[1] + salt_);
    sum_ += static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
  }

  uint64_t sum_ = 0, salt_ = 0;
};

}  // namespace hvdtf_shim
