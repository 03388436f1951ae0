// Waits until every rank has run out of data, and gives the last to do so.
#pragma once

#include "collective.h"

namespace hvdtf_shim {

REGISTER_OP("HvdTfJoin").KEYED.Output("last_rank: int32").SetShapeFn(scalar_shape);

class JoinKernel : public CollectiveKernel {
 public:
  explicit JoinKernel(tf::OpKernelConstruction* c) : CollectiveKernel(c, HVDTF_JOIN) {}

 private:
  Status prepare(tf::OpKernelContext* context, hvdtf_request& request, Outputs&) override {
    tf::Tensor* last_rank;
    TF_RETURN_IF_ERROR(context->allocate_output(0, {}, &last_rank));
    request.answer = last_rank->flat<int32_t>().data();
    return Status();
  }
};

REGISTER_KERNELS("HvdTfJoin", JoinKernel, HostMemory("qualifiers").HostMemory("last_rank"));

}  // namespace hvdtf_shim
