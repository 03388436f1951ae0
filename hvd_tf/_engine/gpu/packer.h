#pragma once

#include <vector>

#include "gpu/device.h"
#include "gpu/dot_table.h"

namespace hvdtf {

// Launches our kernels. The main one copies, scales and casts many tensors at once.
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
  void add_dot_products(dot_kernel::Table table, unsigned vectors) const;

 private:
  void launch(void* kernel, unsigned blocks, void* table) const;

  const Device& device_;
  void* module_ = nullptr;
  void* pack_ = nullptr;
  void* dots_ = nullptr;
};

}  // namespace hvdtf
