// Combines every rank's tensors, element by element.
#pragma once

#include "collective.h"

namespace hvdtf_shim {

REGISTER_COLLECTIVE("HvdTfAllreduce").REDUCING.SetShapeFn(same_shapes);

class AllreduceKernel : public ReducingKernel {
 public:
  explicit AllreduceKernel(tf::OpKernelConstruction* c) : ReducingKernel(c, HVDTF_ALLREDUCE) {}
};

REGISTER_KERNELS("HvdTfAllreduce", AllreduceKernel, COLLECTIVE_ON_GPU);

}  // namespace hvdtf_shim
