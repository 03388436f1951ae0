// Waits for every member.
#pragma once

#include "collective.h"

namespace hvdtf_shim {

inline Status no_shapes(InferenceContext*) { return Status(); }

REGISTER_OP("HvdTfBarrier").KEYED.SetShapeFn(no_shapes);

class BarrierKernel : public CollectiveKernel {
 public:
  explicit BarrierKernel(tf::OpKernelConstruction* c) : CollectiveKernel(c, HVDTF_BARRIER) {}
};

REGISTER_KERNELS("HvdTfBarrier", BarrierKernel, HostMemory("qualifiers"));

}  // namespace hvdtf_shim
