// The ops that read a number when they run, and involve no other rank.
#pragma once

#include "collective.h"

namespace hvdtf_shim {

REGISTER_OP("HvdTfQuery")
    .Output("value: int32")
    .Attr("what: {'rank', 'size', 'local_rank', 'local_size', 'included'}")
    .Attr("process_set: int = 0")
    .SetIsStateful()
    .SetShapeFn(scalar_shape);
REGISTER_OP("HvdTfIteration").Output("iteration: int64").SetIsStateful().SetShapeFn(scalar_shape);

class QueryKernel : public tf::OpKernel {
 public:
  explicit QueryKernel(tf::OpKernelConstruction* c) : OpKernel(c) {
    OP_REQUIRES_OK(c, c->GetAttr("what", &what_));
    OP_REQUIRES_OK(c, c->GetAttr("process_set", &process_set_));
  }

  void Compute(tf::OpKernelContext* context) override {
    int value = hvdtf_query(what_.c_str(), process_set_);
    OP_REQUIRES(context, value != HVDTF_QUERY_NOT_RUNNING,
                to_status(HVDTF_NOT_RUNNING, "Horovod has not been initialized; use hvd.init()."));
    tf::Tensor* output;
    OP_REQUIRES_OK(context, context->allocate_output(0, {}, &output));
    output->scalar<int32_t>()() = value;
  }

 private:
  std::string what_;
  int process_set_;
};

// The iteration of the v1 while loop that holds this op.
class IterationKernel : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(tf::OpKernelContext* context) override {
    tf::Tensor* output;
    OP_REQUIRES_OK(context, context->allocate_output(0, {}, &output));
    output->scalar<Int64>()() = context->frame_iter().iter_id;
  }
};

REGISTER_KERNELS("HvdTfQuery", QueryKernel, HostMemory("value"));
REGISTER_KERNELS("HvdTfIteration", IterationKernel, HostMemory("iteration"));

}  // namespace hvdtf_shim
