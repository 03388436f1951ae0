// Copying from some ranks to all: the movement behind broadcast and allgather.
#pragma once

#include <string>
#include <vector>

#include "base/packing.h"
#include "move/pipeline.h"

namespace hvdtf {

// Bytes that one rank has and every rank gets. All ranks list the same sources and sizes.
struct Parcel {
  int source;
  const char* from;  // read on the source only
  char* to;          // null to discard
  size_t bytes;
};

void spread(Pipeline& pipeline, const std::vector<Parcel>& parcels);

// Every rank's values, one rank after another. All ranks give equally many.
std::vector<uint64_t> gather_numbers(Pipeline& pipeline, const std::vector<uint64_t>& mine);
Texts gather_texts(Pipeline& pipeline, const std::string& mine);

}  // namespace hvdtf
