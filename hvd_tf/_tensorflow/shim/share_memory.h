// The ranks agree on whether they can split one update of a weight, and get its slots ready.
#pragma once

#include <array>
#include <future>

#include "checksum.h"
#include "share_variables.h"
#include "tensorflow/core/platform/env.h"
#include "tokens.h"

namespace hvdtf_shim {

// The `receipt` is 1 if each rank must update the whole weight itself, and otherwise 0, in which
// case the `store` has `rows` rows of memory that the host's ranks share. The op is also a barrier,
// so no rank writes to that memory while another has yet to begin the step. It ignores `waits`.
//
// `variables` are the weight and then its slots, but a reference variable is in `values` instead.
// In a v1 graph, all the updates of one weight have the same `token`.
REGISTER_OP("HvdTfShareMemory")
    .KEYED.Input("store: resource")
    .Input("values: V")
    .Input("variables: N * resource")
    .Output("receipt: int64")
    .Attr("dtype: type")
    .Attr("rows: int >= 0")
    .Attr("elements: int >= 1")
    .Attr("waits: bool = true")
    .Attr("V: list(type) >= 0 = []")
    .Attr("N: int >= 0 = 0")
    .Attr("token: string = ''")
    .SetShapeFn(scalar_shape);

class ShareMemoryKernel : public CollectiveKernel {
 public:
  explicit ShareMemoryKernel(tf::OpKernelConstruction* c)
      : CollectiveKernel(c, HVDTF_BARRIER),
        is_on_gpu_(c->device_type() == tf::DeviceType(tf::DEVICE_GPU)) {
    std::vector<tf::DataType> value_types;
    std::string key;
    OP_REQUIRES_OK(c, c->GetAttr("dtype", &dtype_));
    OP_REQUIRES_OK(c, c->GetAttr("rows", &rows_));
    OP_REQUIRES_OK(c, c->GetAttr("elements", &elements_));
    OP_REQUIRES_OK(c, c->GetAttr("V", &value_types));
    OP_REQUIRES_OK(c, c->GetAttr("N", &variable_count_));
    OP_REQUIRES_OK(c, c->GetAttr("token", &token_));
    OP_REQUIRES_OK(c, c->GetAttr("key", &key));
    first_variable_ = c->num_inputs() - variable_count_;
    store_input_ = first_variable_ - value_types.size() - 1;
    own_token_ = token_ + key + name();
    if (!token_.empty()) held_.hold(token_), held_.hold(own_token_);
  }

  void ComputeAsync(tf::OpKernelContext* context, DoneCallback done) override {
    tf::Tensor* output;
    OP_REQUIRES_OK_ASYNC(context, context->allocate_output(0, {}, &output), done);
    auto votes = std::make_shared<Votes>();
    OP_REQUIRES_OK_ASYNC(context, vote(context, *votes), done);
    const int64_t count = votes->size();
    const hvdtf_tensor tensor{
        engine_dtype(tf::DT_INT64), 1, &count, sizeof *votes, votes->data(), votes->data()};
    auto amend = [&](hvdtf_request& request) {
      request.kind = HVDTF_ALLREDUCE;
      request.reduction = HVDTF_MAX;
      request.needs_everyone = true;
      request.tensors = &tensor;
      request.tensor_count = 1;
    };
    start(context, amend, [this, context, output, votes, done] {
      const Votes& all = *votes;
      if (!context->status().ok()) return done();
      OP_REQUIRES_ASYNC(context, !all[kHasSlotsOnGpu], refusal(), done);
      const bool is_whole = all[kWantsWhole] || all[kChecksum] != ~all[kInverseChecksum];
      output->scalar<Int64>()() = is_whole;
      if (is_whole || !(all[kWantsMemory] || all[kHasOwnSlot])) return done();
      // This may be the engine's thread, which must not wait for further collectives.
      tf::Env::Default()->SchedClosure([this, context, votes, done] {
        if ((*votes)[kWantsMemory]) take_memory(context);
        if (context->status().ok()) fill_memory(context);
        done();
      });
    });
  }

 private:
  // The ranks take the maximum of each. That of the inverse gives the least checksum.
  enum Vote { kChecksum, kInverseChecksum, kWantsWhole, kWantsMemory, kHasOwnSlot, kHasSlotsOnGpu };
  using Votes = std::array<int64_t, kHasSlotsOnGpu + 1>;
  using Amend = std::function<void(hvdtf_request&)>;

  Status vote(tf::OpKernelContext* context, Votes& votes) const {
    votes[kHasSlotsOnGpu] = is_on_gpu_ && rows_ > 0;
    // A checksum cannot read a GPU's memory. Two updates in one run may overlap, and then neither
    // would know which values the other has written.
    votes[kWantsWhole] = is_on_gpu_ || Tokens::count(token_) > Tokens::count(own_token_);
    if (votes[kWantsWhole]) return Status();

    VariablePointer store;
    TF_RETURN_IF_ERROR(variable_at(context, store_input_, dtype_, store));
    tf::mutex_lock store_lock(*store->mu());
    std::shared_ptr<SharedSlots> shared = SharedSlots::of(*store);
    if (shared && !shared->belongs_to(serial())) shared = nullptr;
    votes[kWantsMemory] = rows_ > 0 && (!shared || shared->has_readers());

    Checksum checksum;
    auto add = [&](const tf::Tensor& value) {
      checksum.add(value.tensor_data().data(), value.tensor_data().size());
    };
    for (int input = store_input_ + 1; input < first_variable_; ++input) add(context->input(input));
    for (int input = first_variable_; input < context->num_inputs(); ++input) {
      VariablePointer variable;
      TF_RETURN_IF_ERROR(variable_at(context, input, dtype_, variable));
      tf::tf_shared_lock lock(*variable->mu());
      const int row = input - (context->num_inputs() - rows_);
      const bool is_shared = row >= 0 && shared && shared->holds(row, *variable);
      // A slot that only some ranks have written counts as different, for one update.
      add(is_shared ? tf::Tensor() : *variable->tensor());
      votes[kHasOwnSlot] |= row >= 0 && !is_shared;
    }
    votes[kChecksum] = checksum.value();
    votes[kInverseChecksum] = ~checksum.value();
    return Status();
  }

  void take_memory(tf::OpKernelContext* context) {
    const int64_t shape[] = {rows_,
                             (elements_ + kRowAlignment - 1) / kRowAlignment * kRowAlignment};
    const size_t bytes = shape[0] * shape[1] * tf::DataTypeSize(dtype_);
    const hvdtf_tensor tensor{engine_dtype(dtype_), 2, shape, bytes, nullptr, nullptr};
    const int set_serial = serial();
    int64_t receipt;
    run(context, [&](hvdtf_request& request) {
      request.kind = HVDTF_SHARE_MEMORY;
      request.receipt = &receipt;
      request.tensors = &tensor;
      request.tensor_count = 1;
    });
    if (!context->status().ok()) return;
    void* address = reinterpret_cast<void*>(receipt);
    auto shared = std::make_shared<SharedSlots>(address, set_serial, rows_);
    VariablePointer store;
    OP_REQUIRES_OK(context, variable_at(context, store_input_, dtype_, store));
    tf::mutex_lock lock(*store->mu());
    *store->tensor() = View::make(shared, address, dtype_, tf::TensorShape({shape[0], shape[1]}),
                                  Access::kReadOnly);
  }

  // All shares are in place before any slot moves, or a step that then fails would lose the state.
  void fill_memory(tf::OpKernelContext* context) {
    VariablePointer store, slot;
    OP_REQUIRES_OK(context, variable_at(context, store_input_, dtype_, store));
    for (int row = 0; row < rows_ && variable_count_ >= rows_; ++row) {
      const int input = context->num_inputs() - rows_ + row;
      OP_REQUIRES_OK(context, variable_at(context, input, dtype_, slot));
      tf::mutex_lock store_lock(*store->mu()), slot_lock(*slot->mu());
      const tf::Tensor& value = *slot->tensor();
      if (value.dtype() != dtype_ || value.NumElements() != elements_) continue;  // opening fails
      const tf::Tensor place = row_of(*store->tensor(), row, value.shape());
      OP_REQUIRES_OK(context, copy_own_share(context, value, place, request_.process_set));
    }
    run(context, [](hvdtf_request&) {});  // a barrier
  }

  Status refusal() const {
    const std::string variable = request_.label_count ? request_.labels[0] : name();
    return to_status(HVDTF_INVALID,
                     "sharded=True keeps the optimizer's state in host memory, but '" + variable +
                         "' is on a GPU, where that is slower than no "
                         "sharding. Drop sharded=True.");
  }

  int serial() const { return hvdtf_query("serial", request_.process_set); }

  // One run of the op makes up to three requests. `amend` is called before this returns.
  void start(tf::OpKernelContext* context, const Amend& amend, DoneCallback done) {
    starting() = &amend;
    CollectiveKernel::ComputeAsync(context, std::move(done));
  }

  void run(tf::OpKernelContext* context, const Amend& amend) {
    auto ended = std::make_shared<std::promise<void>>();
    start(context, amend, [ended] { ended->set_value(); });
    ended->get_future().wait();
  }

  Status prepare(tf::OpKernelContext*, hvdtf_request&, Outputs& outputs) override {
    outputs.amend = *starting();
    return Status();
  }

  // Passes from start() to prepare(), which runs inside it.
  static const Amend*& starting() {
    static thread_local const Amend* amend;
    return amend;
  }

  static constexpr Int64 kRowAlignment = 256;
  const bool is_on_gpu_;
  tf::DataType dtype_;
  Int64 elements_;
  int rows_, variable_count_, store_input_, first_variable_;
  std::string token_, own_token_;
  Tokens held_;
};

REGISTER_KERNELS(
    "HvdTfShareMemory", ShareMemoryKernel,
    HostMemory("qualifiers").HostMemory("store").HostMemory("variables").HostMemory("receipt"));

}  // namespace hvdtf_shim
