// Sends each member its own block of rows. With `equal`, the input `splits` is ignored.
// With several tensors, both kinds of splits list those of one tensor after another's.
#pragma once

#include "collective.h"

namespace hvdtf_shim {

inline Status alltoall_shapes(InferenceContext* c) {
  const int count = c->num_outputs() - 1;
  c->set_output(count, c->Vector(c->UnknownDim()));
  return with_other_rows(c, count);
}

REGISTER_COLLECTIVE("HvdTfAlltoall")
    .Input("splits: int32")
    .Output("received_splits: int32")
    .Attr("equal: bool")
    .SetShapeFn(alltoall_shapes);

class AlltoallKernel : public CollectiveKernel {
 public:
  explicit AlltoallKernel(tf::OpKernelConstruction* c) : CollectiveKernel(c, HVDTF_ALLTOALL) {
    OP_REQUIRES_OK(c, c->GetAttr("equal", &has_equal_blocks_));
  }

 private:
  Status prepare(tf::OpKernelContext* context, hvdtf_request& request, Outputs& outputs) override {
    if (!has_equal_blocks_) {
      const tf::Tensor& splits = context->input(context->num_inputs() - 1);
      if (splits.dims() != 1 || splits.NumElements() == 0) {
        return to_status(HVDTF_INVALID,
                         "alltoall '" + std::string(request.key, request.key_bytes) +
                             "': splits must list a number for each rank, but has shape " +
                             splits.shape().DebugString());
      }
      request.splits = splits.flat<int32_t>().data();
      request.split_count = splits.NumElements();
    }
    // The size is negative for an unknown set, which the engine then reports.
    const int size = std::max(0, hvdtf_query("size", request.process_set));
    tf::Tensor* received;
    const int count = context->num_outputs() - 1;
    TF_RETURN_IF_ERROR(context->allocate_output(count, {count * size}, &received));
    request.answer = received->flat<int32_t>().data();
    outputs.have_other_rows = true;
    return Status();
  }

  bool has_equal_blocks_ = false;
};

REGISTER_KERNELS("HvdTfAlltoall", AlltoallKernel,
                 COLLECTIVE_ON_GPU.HostMemory("splits").HostMemory("received_splits"));

}  // namespace hvdtf_shim
