// Copies the root's tensors to every rank.
#pragma once

#include "collective.h"

namespace hvdtf_shim {

REGISTER_COLLECTIVE("HvdTfBroadcast")
    .Attr("root_rank: int")
    .Attr("root_shares_input: bool = false")
    .SetShapeFn(same_shapes);

class BroadcastKernel : public CollectiveKernel {
 public:
  explicit BroadcastKernel(tf::OpKernelConstruction* c) : CollectiveKernel(c, HVDTF_BROADCAST) {
    OP_REQUIRES_OK(c, c->GetAttr("root_rank", &request_.root));
    OP_REQUIRES_OK(c, c->GetAttr("root_shares_input", &root_shares_input_));
  }

 private:
  Status prepare(tf::OpKernelContext*, hvdtf_request& request, Outputs& outputs) override {
    outputs.are_the_inputs =
        root_shares_input_ && !request.on_gpu && hvdtf_query("rank", 0) == request.root;
    return Status();
  }

  bool root_shares_input_ = false;
};

REGISTER_KERNELS("HvdTfBroadcast", BroadcastKernel, COLLECTIVE_ON_GPU);

}  // namespace hvdtf_shim
