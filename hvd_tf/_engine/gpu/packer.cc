#include "gpu/packer.h"

#include <tuple>

namespace hvdtf {

using namespace pack_kernel;

Packer::Packer(const Device& device, const std::string& ptx) : device_(device) {
  const cuda::Driver& driver = device.driver;
  driver.check(driver.cuModuleLoadData(&module_, ptx.c_str()), "loading our kernels");
  driver.check(driver.cuModuleGetFunction(&pack_, module_, "hvdtf_pack"), "finding a kernel");
  driver.check(driver.cuModuleGetFunction(&dots_, module_, "hvdtf_dots"), "finding a kernel");
}

Packer::~Packer() { device_.driver.cuModuleUnload(module_); }

void Packer::launch(void* kernel, unsigned blocks, void* table) const {
  device_.driver.check(device_.driver.cuLaunchKernel(kernel, blocks, 1, 1, kThreads, 1, 1, 0,
                                                     device_.stream, &table, nullptr),
                       "launching a kernel");
}

void Packer::add_dot_products(dot_kernel::Table table, unsigned vectors) const {
  launch(dots_, dot_kernel::pair_count(vectors) * table.blocks_per_pair, &table);
}

void Packer::run(const std::vector<Move>& moves) const {
  constexpr size_t kMostElements = 1 << 30;  // the kernel counts in 32 bits
  Table table{};
  unsigned blocks = 0;
  auto flush = [&] {
    if (blocks > 0) launch(pack_, blocks, &table);
    blocks = table.item_count = 0;
  };
  for (const auto& [cast, from, to, count] : moves) {
    auto current = std::tie(table.from, table.to, table.factor, table.divisor);
    auto wanted = std::tie(cast.from, cast.to, cast.factor, cast.divisor);
    if (current != wanted) flush();
    current = wanted;
    const unsigned tile = tile_elements(cast.from, cast.to);
    for (size_t at = 0; at < count; at += kMostElements) {
      if (table.item_count == kMostItems) flush();
      unsigned part = static_cast<unsigned>(std::min(count - at, kMostElements));
      table.items[table.item_count++] = {from + at * size_of(cast.from), to + at * size_of(cast.to),
                                         part, blocks};
      blocks += (part + tile - 1) / tile;
    }
  }
  flush();
}

}  // namespace hvdtf
