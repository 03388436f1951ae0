// Combines every rank's tensors, and gives each rank a share of the rows.
#pragma once

#include "collective.h"

namespace hvdtf_shim {

inline Status reducescatter_shapes(InferenceContext* c) {
  return with_other_rows(c, c->num_outputs());
}

REGISTER_COLLECTIVE("HvdTfReducescatter").REDUCING.SetShapeFn(reducescatter_shapes);

class ReducescatterKernel : public ReducingKernel {
 public:
  explicit ReducescatterKernel(tf::OpKernelConstruction* c)
      : ReducingKernel(c, HVDTF_REDUCESCATTER) {}

 private:
  Status prepare(tf::OpKernelContext*, hvdtf_request&, Outputs& outputs) override {
    outputs.have_other_rows = true;
    return Status();
  }
};

REGISTER_KERNELS("HvdTfReducescatter", ReducescatterKernel, COLLECTIVE_ON_GPU);

}  // namespace hvdtf_shim
