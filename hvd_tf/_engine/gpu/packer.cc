#include "gpu/packer.h"

#include <tuple>

namespace hvdtf {

using namespace pack_kernel;

Packer::Packer(const Device& device, const std::string& ptx) : device_(device) {
  const cuda::Driver& driver = device.driver;
  driver.check(driver.cuModuleLoadData(&module_, ptx.c_str()), "loading the packing kernel");
  driver.check(driver.cuModuleGetFunction(&kernel_, module_, "hvdtf_pack"), "finding the kernel");
}

Packer::~Packer() { device_.driver.cuModuleUnload(module_); }

void Packer::run(const std::vector<Move>& moves) const {
  constexpr size_t kMostElements = 1 << 30;  // the kernel counts in 32 bits
  Table table{};
  unsigned blocks = 0;
  auto launch = [&] {
    if (blocks == 0) return;
    void* arguments[] = {&table};
    device_.driver.check(device_.driver.cuLaunchKernel(kernel_, blocks, 1, 1, kThreads, 1, 1, 0,
                                                       device_.stream, arguments, nullptr),
                         "launching the packing kernel");
    blocks = table.item_count = 0;
  };
  for (const auto& [cast, from, to, count] : moves) {
    auto current = std::tie(table.from, table.to, table.factor, table.divisor);
    auto wanted = std::tie(cast.from, cast.to, cast.factor, cast.divisor);
    if (current != wanted) launch();
    current = wanted;
    const unsigned tile = tile_elements(cast.from, cast.to);
    for (size_t at = 0; at < count; at += kMostElements) {
      if (table.item_count == kMostItems) launch();
      unsigned part = static_cast<unsigned>(std::min(count - at, kMostElements));
      table.items[table.item_count++] = {from + at * size_of(cast.from), to + at * size_of(cast.to),
                                         part, blocks};
      blocks += (part + tile - 1) / tile;
    }
  }
  launch();
}

}  // namespace hvdtf
