#pragma once

#include <vector>

#include "gpu/device.h"
#include "gpu/pack_table.h"

namespace hvdtf {

// Copies, scales and casts many tensors in one launch of our kernel.
class Packer {
 public:
  struct Cast {
    // Whether the bytes come out as they went in.
    bool is_copy() const { return from == to && factor == 1 && divisor == 1; }

    pack_kernel::Type from = pack_kernel::kByte;
    pack_kernel::Type to = pack_kernel::kByte;
    double factor = 1;
    unsigned divisor = 1;
  };
  struct Move {
    Cast cast;
    const char* from;
    char* to;
    size_t count;
  };

  Packer(const Device& device, const std::string& ptx);
  Packer(const Packer&) = delete;
  ~Packer();

  // Queues one launch for each run of up to kMostItems moves with the same cast.
  void run(const std::vector<Move>& moves) const;

 private:
  const Device& device_;
  void* module_ = nullptr;
  void* kernel_ = nullptr;
};

}  // namespace hvdtf
