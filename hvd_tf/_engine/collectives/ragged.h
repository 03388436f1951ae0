#pragma once

#include "collectives/collective.h"

namespace hvdtf {

// A tensor whose size only the ranks that contribute to it know.
struct RaggedTensor {
  Request* request;
  size_t index;
  bool is_contributed;  // by this rank
};

// Exchanges the sizes, allocates the outputs, and gathers the contributions.
void gather_ragged(const Context& context, const std::vector<RaggedTensor>& tensors);

}  // namespace hvdtf
