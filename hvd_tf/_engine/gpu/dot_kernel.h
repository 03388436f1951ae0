// What one thread of the dot-product kernel does. Like pack_kernel.h, it is plain C++.
#pragma once

#include "gpu/dot_table.h"
#include "gpu/pack_kernel.h"

namespace hvdtf::dot_kernel {

template <class Element>
HVDTF_DEVICE void add_products(const Table& table, unsigned block, unsigned thread) {
  using Stored = typename Element::Stored;
  const unsigned pair = block / table.blocks_per_pair;
  unsigned row = 0;
  while (pair_count(row + 1) <= pair) ++row;
  auto a = reinterpret_cast<const Stored*>(table.vectors + row * table.stride);
  auto b = reinterpret_cast<const Stored*>(table.vectors + (pair - pair_count(row)) * table.stride);
  const unsigned lanes = table.blocks_per_pair * pack_kernel::kThreads;
  const unsigned slot = block * pack_kernel::kThreads + thread;
  double sum = 0;
  for (unsigned i = slot % lanes; i < table.count; i += lanes)
    sum += static_cast<double>(Element::load(a[i])) * Element::load(b[i]);
  table.sums[slot] += sum;
}

HVDTF_DEVICE void run_thread(const Table& table, unsigned block, unsigned thread) {
  using namespace pack_kernel;
  if (table.type == kFloat16) return add_products<Half>(table, block, thread);
  if (table.type == kBfloat16) return add_products<Brain>(table, block, thread);
  if (table.type == kFloat32) return add_products<Plain<float>>(table, block, thread);
  add_products<Plain<double>>(table, block, thread);
}

}  // namespace hvdtf::dot_kernel
