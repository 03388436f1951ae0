// Lets an optimizer's own rule update this rank's share of a weight and of its slots.
//
// The rule runs on helper variables, the `shares`. Opening points them into the weight and into
// the `store`, which is a variable that holds the host's one copy of the slots, a row for each.
// If `whole` is not 0, the share is everything, and the slots are this rank's own.
#pragma once

#include <vector>

#include "collective.h"
#include "shared_slots.h"
#include "tensorflow/core/framework/resource_mgr.h"

namespace hvdtf_shim {

// Helper variables have no initializer, so the first op that uses one creates it.
inline Status variable_at(tf::OpKernelContext* context, int input, tf::DataType dtype,
                          VariablePointer& variable) {
  const auto& handle = context->input(input).flat<tf::ResourceHandle>()(0);
  return tf::LookupOrCreateResource<tf::Var>(context, handle, &variable, [&](tf::Var** created) {
    *created = new tf::Var(dtype);
    return Status();
  });
}

// This rank's share of a tensor, as a vector.
inline tf::Tensor own_share(const tf::Tensor& whole, int process_set, Access access) {
  int64_t range[2];
  hvdtf_own_share(process_set, whole.NumElements(), range);
  return View::of(whole, range[0], tf::TensorShape({range[1] - range[0]}), access);
}

inline Status copy_own_share(tf::OpKernelContext* context, const tf::Tensor& from,
                             const tf::Tensor& to, int process_set) {
  return copy_elements(context, own_share(from, process_set, Access::kReadOnly),
                       own_share(to, process_set, Access::kReadOnly));
}

// A slot's place in the tensor of the store.
inline tf::Tensor row_of(const tf::Tensor& rows, int row, const tf::TensorShape& shape) {
  return View::of(rows, row * rows.dim_size(1), shape, Access::kReadOnly);
}

// The input that several ops have, to act as if this rank were alone.
inline bool is_whole(tf::OpKernelContext* context) {
  const tf::Tensor* whole;
  return context->input("whole", &whole).ok() && whole->NumElements() == 1 &&
         whole->flat<int32_t>()(0) != 0;
}

inline Status open_shapes(InferenceContext* c) {
  for (int i = 1; i < c->num_outputs(); ++i) c->set_output(i, c->input(1));
  c->set_output(0, c->Vector(c->UnknownDim()));
  return Status();
}

// `shares` and `memories` list the weight first, and then the slots.
#define OPENING                              \
  Input("gradient: dtype")                   \
      .Input("whole: int32")                 \
      .Input("store: resource")              \
      .Input("slots: slot_count * resource") \
      .Input("shares: N * resource")         \
      .Output("gradient_share: dtype")       \
      .Output("memories: N * dtype")         \
      .Attr("dtype: type")                   \
      .Attr("slot_count: int >= 0")          \
      .Attr("N: int >= 1")                   \
      .Attr("process_set: int")              \
      .SetIsStateful()                       \
      .SetShapeFn(open_shapes)
REGISTER_OP("HvdTfOpenShares").Input("weight: resource").OPENING;
REGISTER_OP("HvdTfOpenRefShares").Input("weight: Ref(dtype)").OPENING;
REGISTER_OP("HvdTfCloseShares")
    .Input("memories: N * dtype")
    .Input("whole: int32")
    .Input("shares: N * resource")
    .Output("weight: dtype")
    .Attr("dtype: type")
    .Attr("N: int >= 1")
    .Attr("process_set: int")
    .SetIsStateful()
    .SetShapeFn(same_shapes);

class SharesKernel : public tf::OpKernel {
 public:
  explicit SharesKernel(tf::OpKernelConstruction* c) : OpKernel(c) {
    OP_REQUIRES_OK(c, c->GetAttr("dtype", &dtype_));
    OP_REQUIRES_OK(c, c->GetAttr("N", &count_));
    OP_REQUIRES_OK(c, c->GetAttr("process_set", &process_set_));
  }

 protected:
  Status check(const char* what, const tf::Tensor& value, const tf::TensorShape& shape) const {
    if (!value.IsInitialized() || !tf::DMAHelper::buffer(&value)) {
      return to_status(HVDTF_NOT_RUNNING, name() + ": " + what + " is uninitialized");
    }
    if (value.dtype() == dtype_ && value.shape() == shape) return Status();
    return to_status(HVDTF_INVALID, name() + ": " + what + " is " +
                                        tf::DataTypeString(value.dtype()) + " " +
                                        value.shape().DebugString() + ", but the update is " +
                                        tf::DataTypeString(dtype_) + " " + shape.DebugString());
  }

  // The helper variables are the last inputs.
  Status share_at(tf::OpKernelContext* context, int index, VariablePointer& share) const {
    return variable_at(context, context->num_inputs() - count_ + index, dtype_, share);
  }

  int process_set(tf::OpKernelContext* context) const {
    return is_whole(context) ? kNoProcessSet : process_set_;
  }

  static constexpr int kNoProcessSet = -1;
  tf::DataType dtype_;
  int count_;
  int process_set_;
};

class OpenSharesKernel : public SharesKernel {
 public:
  using SharesKernel::SharesKernel;

  void Compute(tf::OpKernelContext* context) override {
    OP_REQUIRES(context, context->num_inputs() == kFirstSlot + 2 * count_ - 1,
                to_status(HVDTF_INVALID, name() + ": the weight and each slot need one share"));
    const tf::Tensor& gradient = context->input(kGradient);
    const tf::TensorShape& shape = gradient.shape();
    const int set = process_set(context);
    for (int i = 0; i < count_; ++i) {
      tf::Tensor memory;
      OP_REQUIRES_OK(context,
                     i > 0 && set != kNoProcessSet
                         ? open_shared(context, i - 1, shape, memory)
                         : open_own(context, i ? kFirstSlot + i - 1 : kWeight, shape, memory));
      context->set_output(1 + i, View::of(memory, 0, shape, Access::kReadOnly));
      VariablePointer share;
      OP_REQUIRES_OK(context, share_at(context, i, share));
      tf::mutex_lock lock(*share->mu());
      *share->tensor() = own_share(memory, set, Access::kInPlace);
      share->is_initialized = true;
    }
    context->set_output(0, own_share(gradient, set, Access::kReadOnly));
  }

 private:
  enum Input { kWeight, kGradient, kWhole, kStore, kFirstSlot };

  Status open_own(tf::OpKernelContext* context, int input, const tf::TensorShape& shape,
                  tf::Tensor& memory) const {
    if (context->input_is_ref(input)) {
      memory = context->mutable_input(input, /*lock_held=*/false);
      return check("the variable", memory, shape);
    }
    VariablePointer variable;
    TF_RETURN_IF_ERROR(variable_at(context, input, dtype_, variable));
    tf::mutex_lock lock(*variable->mu());
    tf::Tensor& value = *variable->tensor();
    TF_RETURN_IF_ERROR(check("the variable", value, shape));
    if (!is_only_reference(value)) {  // a reader keeps the old value
      tf::Tensor copy;
      TF_RETURN_IF_ERROR(context->allocate_temp(dtype_, shape, &copy));
      TF_RETURN_IF_ERROR(copy_elements(context, value, copy));
      value = copy;
    }
    // As a view, the variable does not count our other views as readers. Otherwise the next update
    // would move it to new memory, and one that overlaps this one would lose it.
    value = View::of(value, 0, shape, Access::kInPlace);
    memory = View::of(value, 0, shape, Access::kReadOnly);
    return Status();
  }

  // A slot leaves the store whenever something else writes to it, as a restore does.
  Status open_shared(tf::OpKernelContext* context, int index, const tf::TensorShape& shape,
                     tf::Tensor& memory) const {
    VariablePointer store, slot;
    TF_RETURN_IF_ERROR(variable_at(context, kStore, dtype_, store));
    TF_RETURN_IF_ERROR(variable_at(context, kFirstSlot + index, dtype_, slot));
    tf::mutex_lock store_lock(*store->mu()), slot_lock(*slot->mu());
    TF_RETURN_IF_ERROR(check("a slot", *slot->tensor(), shape));
    const tf::Tensor& rows = *store->tensor();
    const std::shared_ptr<SharedSlots> shared = SharedSlots::of(*store);
    if (!shared || rows.dtype() != dtype_ || rows.dims() != 2 || rows.dim_size(0) <= index ||
        rows.dim_size(1) < shape.num_elements()) {
      return to_status(HVDTF_INVALID, name() + ": the slots have no shared memory of their size");
    }
    memory = row_of(rows, index, shape);
    if (shared->holds(index, *slot)) return Status();
    TF_RETURN_IF_ERROR(copy_own_share(context, *slot->tensor(), memory, process_set_));
    shared->publish(index, std::move(slot), memory);
    return Status();
  }
};

// A rule that assigns to a helper variable gives it other memory, so closing copies that back.
class CloseSharesKernel : public SharesKernel {
 public:
  using SharesKernel::SharesKernel;

  void Compute(tf::OpKernelContext* context) override {
    const int set = process_set(context);
    for (int i = 0; i < count_; ++i) {
      VariablePointer share;
      OP_REQUIRES_OK(context, share_at(context, i, share));
      tf::mutex_lock lock(*share->mu());
      tf::Tensor place = own_share(context->input(i), set, Access::kInPlace);
      // A rank's share may be empty, and then a rule's result has no buffer.
      if (place.NumElements() == 0) continue;
      OP_REQUIRES_OK(context, check("a share", *share->tensor(), place.shape()));
      OP_REQUIRES_OK(context, copy_elements(context, *share->tensor(), place));
      *share->tensor() = place;
    }
    context->set_output(0, context->input(0));
  }
};

#define CLOSING_ON_GPU HostMemory("whole").HostMemory("shares")
#define OPENING_ON_GPU CLOSING_ON_GPU.HostMemory("store").HostMemory("slots")
REGISTER_KERNELS("HvdTfOpenShares", OpenSharesKernel, OPENING_ON_GPU.HostMemory("weight"));
REGISTER_KERNELS("HvdTfOpenRefShares", OpenSharesKernel, OPENING_ON_GPU);
REGISTER_KERNELS("HvdTfCloseShares", CloseSharesKernel, CLOSING_ON_GPU);

}  // namespace hvdtf_shim
