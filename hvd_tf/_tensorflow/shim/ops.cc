// The op definitions and kernels. Saved graphs hold these names and attributes: add to them, with
// defaults, but never rename or remove one.

#include "call.h"

namespace hvdtf_shim {
namespace {

using tf::shape_inference::InferenceContext;

Status same_shapes(InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->input(i));
  return Status();
}

Status with_other_rows(InferenceContext* c, int count) {
  for (int i = 0; i < count; ++i) {
    tf::shape_inference::ShapeHandle shape;
    TF_RETURN_IF_ERROR(c->WithRankAtLeast(c->input(i), 1, &shape));
    TF_RETURN_IF_ERROR(c->ReplaceDim(shape, 0, c->UnknownDim(), &shape));
    c->set_output(i, shape);
  }
  return Status();
}

Status gathered_shapes(InferenceContext* c) {
  int count = c->num_outputs() - 1;
  c->set_output(count, c->Vector(count));
  return with_other_rows(c, count);
}

Status swapped_shapes(InferenceContext* c) {
  c->set_output(1, c->Vector(c->UnknownDim()));
  return with_other_rows(c, 1);
}

Status scattered_shapes(InferenceContext* c) { return with_other_rows(c, c->num_outputs()); }

Status no_shapes(InferenceContext*) { return Status(); }

Status scalar_shape(InferenceContext* c) {
  c->set_output(0, c->Scalar());
  return Status();
}

// Stateful, so that TensorFlow neither folds nor merges them. `qualifiers` are scalars that extend
// the key at run time: the name of an eager call, or the counters of enclosing loops.
#define KEYED                                       \
  Input("qualifiers: Q")                            \
      .Attr("Q: list({int32, int64, string}) >= 0") \
      .Attr("key: string")                          \
      .Attr("labels: list(string) = []")            \
      .Attr("origin: string = ''")                  \
      .Attr("process_set: int = 0")                 \
      .SetIsStateful()
#define REGISTER_COLLECTIVE(name) \
  REGISTER_OP(name).Input("tensors: T").Output("outputs: T").Attr("T: list(type) >= 1").KEYED
#define REDUCING                      \
  Attr("reduction: int")              \
      .Attr("prescale: float = 1.0")  \
      .Attr("postscale: float = 1.0") \
      .Attr("wire: string = ''")

REGISTER_COLLECTIVE("HvdTfAllreduce").REDUCING.SetShapeFn(same_shapes);
REGISTER_COLLECTIVE("HvdTfBroadcast")
    .Attr("root_rank: int")
    .Attr("root_shares_input: bool = false")
    .SetShapeFn(same_shapes);
REGISTER_COLLECTIVE("HvdTfAllgather").Output("first_rows: int64").SetShapeFn(gathered_shapes);
REGISTER_COLLECTIVE("HvdTfAlltoall")
    .Input("splits: int32")
    .Output("received_splits: int32")
    .Attr("equal: bool")
    .SetShapeFn(swapped_shapes);
REGISTER_COLLECTIVE("HvdTfReducescatter").REDUCING.SetShapeFn(scattered_shapes);
REGISTER_OP("HvdTfBarrier").KEYED.SetShapeFn(no_shapes);
REGISTER_OP("HvdTfJoin").KEYED.Output("last_rank: int32").SetShapeFn(scalar_shape);

REGISTER_OP("HvdTfQuery")
    .Output("value: int32")
    .Attr("what: {'rank', 'size', 'local_rank', 'local_size', 'included'}")
    .Attr("process_set: int = 0")
    .SetIsStateful()
    .SetShapeFn(scalar_shape);
REGISTER_OP("HvdTfIteration").Output("iteration: int64").SetIsStateful().SetShapeFn(scalar_shape);

template <hvdtf_kind kKind>
class CollectiveKernel : public tf::AsyncOpKernel {
 public:
  explicit CollectiveKernel(tf::OpKernelConstruction* c) : AsyncOpKernel(c) {
    std::vector<tf::DataType> types;
    if (kHasTensors) OP_REQUIRES_OK(c, c->GetAttr("T", &types));
    for (tf::DataType type : types) {
      dtypes_.push_back(engine_dtype(type));
      OP_REQUIRES(c, dtypes_.back() >= 0,
                  to_status(HVDTF_INVALID, "hvd_tf cannot send " + tf::DataTypeString(type)));
    }
    OP_REQUIRES_OK(c, c->GetAttr("key", &key_));
    OP_REQUIRES_OK(c, c->GetAttr("labels", &labels_));
    OP_REQUIRES_OK(c, c->GetAttr("origin", &origin_));
    for (const std::string& label : labels_) label_pointers_.push_back(label.c_str());

    OP_REQUIRES_OK(c, c->GetAttr("process_set", &request_.process_set));
    if (kKind == HVDTF_ALLTOALL) OP_REQUIRES_OK(c, c->GetAttr("equal", &has_equal_blocks_));
    request_.kind = kKind;
    request_.on_gpu = kHasTensors && c->device_type() == tf::DeviceType(tf::DEVICE_GPU);
    request_.origin = origin_.c_str();
    request_.labels = label_pointers_.data();
    request_.label_count = labels_.size();
    float prescale = 1, postscale = 1;
    std::string wire;
    if (kKind == HVDTF_BROADCAST) {
      OP_REQUIRES_OK(c, c->GetAttr("root_rank", &request_.root));
      OP_REQUIRES_OK(c, c->GetAttr("root_shares_input", &root_shares_input_));
    }
    if (kKind == HVDTF_ALLREDUCE || kKind == HVDTF_REDUCESCATTER) {
      OP_REQUIRES_OK(c, c->GetAttr("reduction", &request_.reduction));
      OP_REQUIRES_OK(c, c->GetAttr("prescale", &prescale));
      OP_REQUIRES_OK(c, c->GetAttr("postscale", &postscale));
      OP_REQUIRES_OK(c, c->GetAttr("wire", &wire));
    }
    request_.prescale = prescale;
    request_.postscale = postscale;
    request_.wire = hvdtf_dtype(wire.c_str());
  }

  void ComputeAsync(tf::OpKernelContext* context, DoneCallback done) override {
    std::string suffix;
    const int qualifiers_end = context->num_inputs() - (kKind == HVDTF_ALLTOALL);
    for (int i = dtypes_.size(); i < qualifiers_end; ++i) {
      const tf::Tensor& qualifier = context->input(i);
      OP_REQUIRES_ASYNC(context, qualifier.dims() == 0,
                        to_status(HVDTF_INVALID, name() + ": qualifiers must be scalars"), done);
      if (qualifier.dtype() == tf::DT_STRING) {
        const tf::tstring& text = qualifier.scalar<tf::tstring>()();
        suffix.append(text.data(), text.size());
      } else {
        bool is_wide = qualifier.dtype() == tf::DT_INT64;
        suffix += " in iteration " + std::to_string(is_wide ? qualifier.scalar<Int64>()()
                                                            : qualifier.scalar<int32_t>()());
      }
    }
    // The frame's own id hashes automatic names, which differ between ranks.
    int64_t iteration = context->frame_iter().iter_id;
    if (iteration > 0 && !key_.empty()) suffix += " @" + std::to_string(iteration);

    const std::string& key = suffix.empty() ? key_ : suffix.insert(0, key_);
    hvdtf_request request = request_;
    if (request.on_gpu) request.stream = gpu_stream(context);
    request.key = key.data();
    request.key_bytes = key.size();
    if (kKind == HVDTF_ALLTOALL && !has_equal_blocks_) {
      const tf::Tensor& splits = context->input(qualifiers_end);
      OP_REQUIRES_ASYNC(context, splits.dims() == 1 && splits.NumElements() > 0,
                        to_status(HVDTF_INVALID,
                                  "alltoall '" + key +
                                      "': splits must list a number for each rank, but has shape " +
                                      splits.shape().DebugString()),
                        done);
      request.splits = splits.flat<int32_t>().data();
      request.split_count = splits.NumElements();
    }
    request.attend = key_.empty();  // an eager call
    const bool shares =
        root_shares_input_ && !request.on_gpu && hvdtf_query("rank", 0) == request.root;
    Call::start(context, request, dtypes_, shares, habit_, std::move(done));
  }

  // It only queues a request, which costs less than a hop to another thread.
  bool IsExpensive() override { return false; }

 private:
  static constexpr bool kHasTensors = kKind != HVDTF_BARRIER && kKind != HVDTF_JOIN;

  hvdtf_request request_{};
  bool has_equal_blocks_ = false;
  bool root_shares_input_ = false;
  Habit habit_;
  std::vector<int> dtypes_;
  std::string key_;
  std::string origin_;
  std::vector<std::string> labels_;
  std::vector<const char*> label_pointers_;
};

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

// Everything but strings. TensorFlow's own GPU kernels keep int32 in host memory, but a list cannot
// be partly there. So ours take it in device memory, and TensorFlow inserts the copies.
constexpr tf::DataType kGpuTypes[] = {
    tf::DT_BOOL,     tf::DT_INT8,   tf::DT_UINT8,  tf::DT_INT16,     tf::DT_UINT16,
    tf::DT_INT32,    tf::DT_UINT32, tf::DT_INT64,  tf::DT_UINT64,    tf::DT_HALF,
    tf::DT_BFLOAT16, tf::DT_FLOAT,  tf::DT_DOUBLE, tf::DT_COMPLEX64, tf::DT_COMPLEX128};

// The last argument extends the GPU kernel's definition.
#define REGISTER_KERNELS(name, Kernel, on_gpu)                        \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tf::DEVICE_CPU), Kernel); \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tf::DEVICE_GPU).on_gpu, Kernel)
#define COLLECTIVE_ON_GPU TypeConstraint("T", kGpuTypes).HostMemory("qualifiers")

REGISTER_KERNELS("HvdTfAllreduce", CollectiveKernel<HVDTF_ALLREDUCE>, COLLECTIVE_ON_GPU);
REGISTER_KERNELS("HvdTfBroadcast", CollectiveKernel<HVDTF_BROADCAST>, COLLECTIVE_ON_GPU);
REGISTER_KERNELS("HvdTfAllgather", CollectiveKernel<HVDTF_ALLGATHER>,
                 COLLECTIVE_ON_GPU.HostMemory("first_rows"));
REGISTER_KERNELS("HvdTfAlltoall", CollectiveKernel<HVDTF_ALLTOALL>,
                 COLLECTIVE_ON_GPU.HostMemory("splits").HostMemory("received_splits"));
REGISTER_KERNELS("HvdTfReducescatter", CollectiveKernel<HVDTF_REDUCESCATTER>, COLLECTIVE_ON_GPU);
REGISTER_KERNELS("HvdTfBarrier", CollectiveKernel<HVDTF_BARRIER>, HostMemory("qualifiers"));
REGISTER_KERNELS("HvdTfJoin", CollectiveKernel<HVDTF_JOIN>,
                 HostMemory("qualifiers").HostMemory("last_rank"));
REGISTER_KERNELS("HvdTfQuery", QueryKernel, HostMemory("value"));
REGISTER_KERNELS("HvdTfIteration", IterationKernel, HostMemory("iteration"));

}  // namespace
}  // namespace hvdtf_shim
