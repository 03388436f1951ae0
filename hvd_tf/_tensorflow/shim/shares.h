// The collectives of the sharded optimizer.
#pragma once

#include "share_memory.h"

namespace hvdtf_shim {

// An allreduce of whose outputs only this rank's share is valid, unless `whole` is not 0.
REGISTER_COLLECTIVE("HvdTfReduceShares").Input("whole: int32").REDUCING.SetShapeFn(same_shapes);

class ReduceSharesKernel : public ReducingKernel {
 public:
  explicit ReduceSharesKernel(tf::OpKernelConstruction* c) : ReducingKernel(c, HVDTF_ALLREDUCE) {}

 private:
  Status prepare(tf::OpKernelContext* context, hvdtf_request& request, Outputs& outputs) override {
    if (is_whole(context)) return Status();
    request.kind = HVDTF_REDUCE_SHARES;
    outputs.amend = [context](hvdtf_request& request) {
      for (size_t i = 0; i < request.tensor_count; ++i) {
        const_cast<hvdtf_tensor&>(request.tensors[i]).output = View::address(
            own_share(*context->mutable_output(i), request.process_set, Access::kReadOnly));
      }
    };
    return Status();
  }
};

// Tells whether any session of this process has an op of this `token` that `demands`.
REGISTER_OP("HvdTfDemand")
    .Output("value: int32")
    .Attr("token: string")
    .Attr("demands: bool")
    .SetIsStateful()
    .SetShapeFn(scalar_shape);

class DemandKernel : public tf::OpKernel {
 public:
  explicit DemandKernel(tf::OpKernelConstruction* c) : OpKernel(c) {
    bool demands;
    OP_REQUIRES_OK(c, c->GetAttr("token", &token_));
    OP_REQUIRES_OK(c, c->GetAttr("demands", &demands));
    if (demands) held_.hold(token_);
  }

  void Compute(tf::OpKernelContext* context) override {
    tf::Tensor* output;
    OP_REQUIRES_OK(context, context->allocate_output(0, {}, &output));
    output->scalar<int32_t>()() = Tokens::count(token_);
  }

 private:
  std::string token_;
  Tokens held_;
};

// Fills in the peers' shares in place, unless `whole` is not 0. `variables` are never read: they
// make a function order its later uses of them after this op.
REGISTER_OP("HvdTfGatherShares")
    .Input("weights: T")
    .Output("outputs: T")
    .Attr("T: list(type) >= 1")
    .KEYED.Input("whole: int32")
    .Input("variables: N * resource")
    .Attr("N: int >= 0")
    .SetShapeFn(same_shapes);

class GatherSharesKernel : public CollectiveKernel {
 public:
  explicit GatherSharesKernel(tf::OpKernelConstruction* c)
      : CollectiveKernel(c, HVDTF_GATHER_SHARES) {}

  void ComputeAsync(tf::OpKernelContext* context, DoneCallback done) override {
    if (!is_whole(context)) return CollectiveKernel::ComputeAsync(context, std::move(done));
    for (int i = 0; i < num_outputs(); ++i) context->set_output(i, context->input(i));
    done();
  }

 private:
  Status prepare(tf::OpKernelContext*, hvdtf_request&, Outputs& outputs) override {
    outputs.are_the_inputs = true;
    return Status();
  }
};

REGISTER_KERNELS("HvdTfReduceShares", ReduceSharesKernel, COLLECTIVE_ON_GPU.HostMemory("whole"));
REGISTER_KERNELS("HvdTfDemand", DemandKernel, HostMemory("value"));
REGISTER_KERNELS("HvdTfGatherShares", GatherSharesKernel,
                 COLLECTIVE_ON_GPU.HostMemory("whole").HostMemory("variables"));

}  // namespace hvdtf_shim
