// The argument of the packing kernel, which both the host and the device compile.
#pragma once

namespace hvdtf::pack_kernel {

constexpr unsigned kThreads = 256;
// A thread moves this many 16-byte vectors, so that enough loads are in flight.
constexpr unsigned kVectorsPerThread = 4;
constexpr unsigned kTileBytes = kThreads * kVectorsPerThread * 16;
// As many as fit in the 4 KiB of a kernel's arguments.
constexpr unsigned kMostItems = 168;

enum Type : unsigned { kByte, kFloat16, kBfloat16, kFloat32, kFloat64 };

constexpr unsigned size_of(Type type) {
  return type == kByte ? 1 : type == kFloat64 ? 8 : type == kFloat32 ? 4 : 2;
}

// The elements that one block of threads moves.
constexpr unsigned tile_elements(Type from, Type to) {
  return kTileBytes / (size_of(from) > size_of(to) ? size_of(from) : size_of(to));
}

struct Item {
  const char* from;
  char* to;
  unsigned count;
  unsigned first_block;
};

// to = from * factor / divisor, for every item. `from` may equal `to` if the types are the same.
struct Table {
  Type from;
  Type to;
  double factor;
  unsigned divisor;
  unsigned item_count;
  Item items[kMostItems];
};
static_assert(sizeof(Table) <= 4096);

}  // namespace hvdtf::pack_kernel
