// Concatenates every rank's rows. `first_rows` says where this rank's start in each output.
#pragma once

#include "collective.h"

namespace hvdtf_shim {

inline Status allgather_shapes(InferenceContext* c) {
  int count = c->num_outputs() - 1;
  c->set_output(count, c->Vector(count));
  return with_other_rows(c, count);
}

REGISTER_COLLECTIVE("HvdTfAllgather").Output("first_rows: int64").SetShapeFn(allgather_shapes);

class AllgatherKernel : public CollectiveKernel {
 public:
  explicit AllgatherKernel(tf::OpKernelConstruction* c) : CollectiveKernel(c, HVDTF_ALLGATHER) {}

 private:
  Status prepare(tf::OpKernelContext* context, hvdtf_request&, Outputs& outputs) override {
    const int count = context->num_outputs() - 1;
    tf::Tensor* first_rows;
    TF_RETURN_IF_ERROR(context->allocate_output(count, {count}, &first_rows));
    outputs.have_other_rows = true;
    outputs.first_rows = first_rows->flat<Int64>().data();
    return Status();
  }
};

REGISTER_KERNELS("HvdTfAllgather", AllgatherKernel, COLLECTIVE_ON_GPU.HostMemory("first_rows"));

}  // namespace hvdtf_shim
