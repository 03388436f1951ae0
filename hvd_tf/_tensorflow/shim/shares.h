// The collectives of the sharded optimizer.
#pragma once

#include <mutex>
#include <set>

#include "share_variables.h"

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

// Tells whether any session of this process has an op of this `token` that `demands`. A session
// makes kernels only for what it runs, and before it runs any of them.
REGISTER_OP("HvdTfDemand")
    .Output("value: int32")
    .Attr("token: string")
    .Attr("demands: bool")
    .SetIsStateful()
    .SetShapeFn(scalar_shape);

class DemandKernel : public tf::OpKernel {
 public:
  explicit DemandKernel(tf::OpKernelConstruction* c) : OpKernel(c) {
    OP_REQUIRES_OK(c, c->GetAttr("token", &token_));
    OP_REQUIRES_OK(c, c->GetAttr("demands", &demands_));
    std::lock_guard<std::mutex> lock(table().mutex);
    if (demands_) table().tokens.insert(token_);
  }

  ~DemandKernel() override {
    std::lock_guard<std::mutex> lock(table().mutex);
    if (demands_) table().tokens.erase(table().tokens.find(token_));
  }

  void Compute(tf::OpKernelContext* context) override {
    tf::Tensor* output;
    OP_REQUIRES_OK(context, context->allocate_output(0, {}, &output));
    std::lock_guard<std::mutex> lock(table().mutex);
    output->scalar<int32_t>()() = table().tokens.count(token_);
  }

 private:
  struct Table {
    std::mutex mutex;
    std::multiset<std::string> tokens;
  };
  static Table& table() {
    static Table* table = new Table;
    return *table;
  }

  std::string token_;
  bool demands_ = false;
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

// Gives the store `rows` rows of memory that the host's ranks share. Once it has them, the op is a
// barrier if it `waits`, and otherwise does nothing.
REGISTER_OP("HvdTfShareMemory")
    .KEYED.Input("store: resource")
    .Output("receipt: int64")
    .Attr("dtype: type")
    .Attr("rows: int >= 1")
    .Attr("elements: int >= 1")
    .Attr("waits: bool")
    .SetShapeFn(scalar_shape);

class ShareMemoryKernel : public CollectiveKernel {
 public:
  explicit ShareMemoryKernel(tf::OpKernelConstruction* c)
      : CollectiveKernel(c, HVDTF_BARRIER),
        is_on_gpu_(c->device_type() == tf::DeviceType(tf::DEVICE_GPU)) {
    Int64 rows, elements;
    OP_REQUIRES_OK(c, c->GetAttr("dtype", &dtype_));
    OP_REQUIRES_OK(c, c->GetAttr("rows", &rows));
    OP_REQUIRES_OK(c, c->GetAttr("elements", &elements));
    OP_REQUIRES_OK(c, c->GetAttr("waits", &waits_));
    shape_[0] = rows;
    shape_[1] = (elements + kRowAlignment - 1) / kRowAlignment * kRowAlignment;
    tensor_.dtype = engine_dtype(dtype_);
    tensor_.ndim = 2;
    tensor_.shape = shape_;
    tensor_.bytes = shape_[0] * shape_[1] * tf::DataTypeSize(dtype_);
  }

  void ComputeAsync(tf::OpKernelContext* context, DoneCallback done) override {
    OP_REQUIRES_ASYNC(context, !is_on_gpu_, refusal(), done);
    tf::Tensor* output;
    OP_REQUIRES_OK_ASYNC(context, context->allocate_output(0, {}, &output), done);
    Int64& receipt = output->scalar<Int64>()();
    VariablePointer store;
    OP_REQUIRES_OK_ASYNC(context, store_of(context, store), done);
    const int serial = hvdtf_query("serial", request_.process_set);
    receipt = is_current(*store, serial) ? 0 : kWanted;
    if (!receipt && !waits_) return done();
    CollectiveKernel::ComputeAsync(context, [this, context, &receipt, serial, done] {
      if (receipt && context->status().ok()) keep(context, receipt, serial);
      done();
    });
  }

 private:
  static constexpr Int64 kRowAlignment = 256, kWanted = -1;

  // Memory outlives its process set, whose ranks may then train with others.
  struct Mapping {
    void* address;
    int serial;  // of that process set
    ~Mapping() { hvdtf_release_shared(address); }
  };

  Status refusal() const {
    const std::string variable = request_.label_count ? request_.labels[0] : name();
    return to_status(HVDTF_INVALID,
                     "sharded=True keeps the optimizer's state in host memory, but '" + variable +
                         "' is on a GPU, where that is slower than no "
                         "sharding. Drop sharded=True.");
  }

  Status store_of(tf::OpKernelContext* context, VariablePointer& store) const {
    return variable_at(context, context->num_inputs() - 1, dtype_, store);
  }

  static bool is_current(tf::Var& store, int serial) {
    tf::mutex_lock lock(*store.mu());
    auto mapping = std::static_pointer_cast<Mapping>(View::owner_of(*store.tensor()));
    return mapping && mapping->serial == serial;
  }

  Status prepare(tf::OpKernelContext* context, hvdtf_request& request, Outputs& outputs) override {
    Int64& receipt = context->mutable_output(0)->scalar<Int64>()();
    if (receipt != kWanted) return Status();
    request.kind = HVDTF_SHARE_MEMORY;
    request.receipt = reinterpret_cast<int64_t*>(&receipt);
    outputs.amend = [this](hvdtf_request& request) {
      request.tensors = &tensor_;
      request.tensor_count = 1;
    };
    return Status();
  }

  void keep(tf::OpKernelContext* context, Int64 receipt, int serial) const {
    std::shared_ptr<Mapping> mapping(new Mapping{reinterpret_cast<void*>(receipt), serial});
    VariablePointer store;
    OP_REQUIRES_OK(context, store_of(context, store));
    tf::mutex_lock lock(*store->mu());
    *store->tensor() = View::make(mapping, mapping->address, dtype_,
                                  tf::TensorShape({shape_[0], shape_[1]}), Access::kReadOnly);
  }

  const bool is_on_gpu_;
  tf::DataType dtype_;
  bool waits_;
  int64_t shape_[2];
  hvdtf_tensor tensor_{};
};

REGISTER_KERNELS("HvdTfReduceShares", ReduceSharesKernel, COLLECTIVE_ON_GPU.HostMemory("whole"));
REGISTER_KERNELS("HvdTfDemand", DemandKernel, HostMemory("value"));
REGISTER_KERNELS("HvdTfGatherShares", GatherSharesKernel,
                 COLLECTIVE_ON_GPU.HostMemory("whole").HostMemory("variables"));
REGISTER_KERNELS("HvdTfShareMemory", ShareMemoryKernel,
                 HostMemory("qualifiers").HostMemory("store").HostMemory("receipt"));

}  // namespace hvdtf_shim
