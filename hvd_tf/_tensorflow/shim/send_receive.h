// Passes one tensor from one rank to another.
//
// `receipt` holds the peer and the message's number. A gradient takes its message's receipt as
// `reply_to`, which is otherwise empty. `anchors` are never read: they only tie a receive into the
// graph.
#pragma once

#include "collective.h"

namespace hvdtf_shim {

inline Status send_shapes(InferenceContext* c) {
  c->set_output(1, c->Vector(2));
  return scalar_shape(c);
}

inline Status recv_shapes(InferenceContext* c) {
  tf::shape_inference::ShapeHandle shape;
  TF_RETURN_IF_ERROR(c->MakeShapeFromShapeTensor(0, &shape));
  c->set_output(0, shape);
  c->set_output(1, c->Vector(2));
  return Status();
}

#define MESSAGE                   \
  KEYED.Input("reply_to: int64")  \
      .Output("receipt: int64")   \
      .Attr("T: list(type) >= 1") \
      .Attr("peer: int")

REGISTER_OP("HvdTfSend").Input("tensors: T").Output("token: float").MESSAGE.SetShapeFn(send_shapes);
REGISTER_OP("HvdTfRecv")
    .Input("shape: int64")
    .Output("outputs: T")
    .MESSAGE.Input("anchors: A")
    .Attr("A: list(type) >= 0")
    .SetShapeFn(recv_shapes);

template <hvdtf_kind kKind>
class MessageKernel : public CollectiveKernel {
 public:
  explicit MessageKernel(tf::OpKernelConstruction* c) : CollectiveKernel(c, kKind) {
    std::vector<tf::DataType> types;
    OP_REQUIRES_OK(c, c->GetAttr("T", &types));
    OP_REQUIRES(c, types.size() == 1, to_status(HVDTF_INVALID, "a message is one tensor"));
    OP_REQUIRES_OK(c, c->GetAttr("peer", &request_.root));
    if (types[0] == tf::DT_STRING) request_.on_gpu = false;
  }

 private:
  Status prepare(tf::OpKernelContext* context, hvdtf_request& request, Outputs& outputs) override {
    const tf::Tensor* reply_to;
    TF_RETURN_IF_ERROR(context->input("reply_to", &reply_to));
    if (reply_to->NumElements() == 2) request.reply_to = reply_to->flat<Int64>()(1);
    tf::Tensor* receipt;
    TF_RETURN_IF_ERROR(context->allocate_output(1, {2}, &receipt));
    request.receipt = reinterpret_cast<int64_t*>(receipt->flat<Int64>().data());
    if (kKind == HVDTF_RECV) {
      outputs.is_received = true;
      return check_shape(context->input(0));
    }
    outputs.are_none = true;
    tf::Tensor* token;
    TF_RETURN_IF_ERROR(context->allocate_output(0, {}, &token));
    token->scalar<float>()() = 0;
    return Status();
  }

  // An output is allocated only with a shape that a sender's tensor has, so no size can overflow.
  Status check_shape(const tf::Tensor& shape) const {
    auto sizes = shape.flat<Int64>();
    bool is_valid = shape.dims() == 1;
    for (int64_t i = 0; i < sizes.size(); ++i) {
      is_valid &= sizes(i) >= 0 || (i == 0 && sizes(i) == HVDTF_ANY_ROWS);
    }
    if (is_valid) return Status();
    return to_status(HVDTF_INVALID, name() + ": shape must list every size but the first, not " +
                                        shape.SummarizeValue(32));
  }
};

// A message of strings may be placed on a GPU too, but stays in host memory.
#define REGISTER_MESSAGE(name, kind, on_host, tensors)                     \
  REGISTER_KERNELS(name, MessageKernel<kind>,                              \
                   COLLECTIVE_ON_GPU.MESSAGE_ON_HOST.HostMemory(on_host)); \
  REGISTER_KERNEL_BUILDER(Name(name)                                       \
                              .Device(tf::DEVICE_GPU)                      \
                              .TypeConstraint<tf::tstring>("T")            \
                              .HostMemory("qualifiers")                    \
                              .MESSAGE_ON_HOST.HostMemory(on_host)         \
                              .HostMemory(tensors),                        \
                          MessageKernel<kind>)
#define MESSAGE_ON_HOST HostMemory("reply_to").HostMemory("receipt")
REGISTER_MESSAGE("HvdTfSend", HVDTF_SEND, "token", "tensors");
REGISTER_MESSAGE("HvdTfRecv", HVDTF_RECV, "shape", "outputs");

}  // namespace hvdtf_shim
