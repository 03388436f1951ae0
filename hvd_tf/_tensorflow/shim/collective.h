// What the definitions and kernels of all collectives share.
#pragma once

#include "call.h"
#include "graph_identity.h"

namespace hvdtf_shim {

using tf::shape_inference::InferenceContext;

inline Status same_shapes(InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->input(i));
  return Status();
}

// The first `count` outputs are like their inputs, except for dimension 0.
inline Status with_other_rows(InferenceContext* c, int count) {
  for (int i = 0; i < count; ++i) {
    tf::shape_inference::ShapeHandle shape;
    TF_RETURN_IF_ERROR(c->WithRankAtLeast(c->input(i), 1, &shape));
    TF_RETURN_IF_ERROR(c->ReplaceDim(shape, 0, c->UnknownDim(), &shape));
    c->set_output(i, shape);
  }
  return Status();
}

inline Status scalar_shape(InferenceContext* c) {
  c->set_output(0, c->Scalar());
  return Status();
}

// Collectives are stateful, so that TensorFlow neither folds nor merges them. `qualifiers` are
// scalars that extend the key at run time: an eager call's name, or the counters of enclosing
// loops.
#define KEYED                                       \
  Input("qualifiers: Q")                            \
      .Attr("Q: list({int32, int64, string}) >= 0") \
      .Attr("key: string")                          \
      .Attr("labels: list(string) = []")            \
      .Attr("origin: string = ''")                  \
      .Attr("process_set: int = 0")                 \
      .Attr("graph_number: int = 0")                \
      .Attr("in_function: bool = false")            \
      .SetIsStateful()
#define REGISTER_COLLECTIVE(name) \
  REGISTER_OP(name).Input("tensors: T").Output("outputs: T").Attr("T: list(type) >= 1").KEYED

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

// A subclass reads its own attributes into `request_`, and may override prepare().
class CollectiveKernel : public tf::AsyncOpKernel {
 public:
  CollectiveKernel(tf::OpKernelConstruction* c, hvdtf_kind kind) : AsyncOpKernel(c) {
    std::vector<tf::DataType> types, qualifier_types;
    if (c->HasAttr("T")) OP_REQUIRES_OK(c, c->GetAttr("T", &types));
    for (tf::DataType type : types) {
      dtypes_.push_back(engine_dtype(type));
      OP_REQUIRES(c, dtypes_.back() >= 0,
                  to_status(HVDTF_INVALID, "hvd_tf cannot send " + tf::DataTypeString(type)));
    }
    OP_REQUIRES_OK(c, c->GetAttr("Q", &qualifier_types));
    qualifier_count_ = qualifier_types.size();
    OP_REQUIRES_OK(c, c->GetAttr("key", &key_));
    OP_REQUIRES_OK(c, c->GetAttr("labels", &labels_));
    OP_REQUIRES_OK(c, c->GetAttr("origin", &origin_));
    for (const std::string& label : labels_) label_pointers_.push_back(label.c_str());

    OP_REQUIRES_OK(c, c->GetAttr("process_set", &request_.process_set));
    request_.kind = kind;
    request_.on_gpu = !types.empty() && c->device_type() == tf::DeviceType(tf::DEVICE_GPU);
    request_.origin = origin_.c_str();
    request_.labels = label_pointers_.data();
    request_.label_count = labels_.size();
    request_.prescale = request_.postscale = 1;
    request_.wire = -1;

    int graph_number;
    bool in_function;
    OP_REQUIRES_OK(c, c->GetAttr("graph_number", &graph_number));
    OP_REQUIRES_OK(c, c->GetAttr("in_function", &in_function));
    graph_.init(key_, request_.process_set, graph_number, in_function);
  }

  void ComputeAsync(tf::OpKernelContext* context, DoneCallback done) override {
    std::string suffix;
    OP_REQUIRES_OK_ASYNC(context, key_suffix(context, suffix), done);
    const std::string& key = suffix.empty() ? key_ : suffix.insert(0, key_);
    hvdtf_request request = request_;
    if (request.on_gpu) request.stream = gpu_stream(context);
    request.key = key.data();
    request.key_bytes = key.size();

    const std::vector<std::string> graph_labels = graph_.labels();
    std::vector<const char*> all_labels;
    if (!graph_labels.empty()) {
      all_labels = label_pointers_;
      for (const std::string& label : graph_labels) all_labels.push_back(label.c_str());
      request.labels = all_labels.data();
      request.label_count = all_labels.size();
    }

    Outputs outputs;
    OP_REQUIRES_OK_ASYNC(context, prepare(context, request, outputs), done);
    const bool is_eager = key_.empty();
    Call::start(context, request, dtypes_, outputs, is_eager, inline_progress_, std::move(done));
  }

  // The kernel only queues a request, which costs less than a hop to another thread.
  bool IsExpensive() final { return false; }

 protected:
  // Completes one run's request, and allocates any output that follows the tensors.
  virtual Status prepare(tf::OpKernelContext*, hvdtf_request&, Outputs&) { return Status(); }

  hvdtf_request request_{};

 private:
  Status key_suffix(tf::OpKernelContext* context, std::string& suffix) const {
    for (size_t i = 0; i < qualifier_count_; ++i) {
      const tf::Tensor& qualifier = context->input(dtypes_.size() + i);
      if (qualifier.dims() != 0) {
        return to_status(HVDTF_INVALID, name() + ": qualifiers must be scalars");
      }
      if (qualifier.dtype() == tf::DT_STRING) {
        const tf::tstring& text = qualifier.scalar<tf::tstring>()();
        suffix.append(text.data(), text.size());
      } else {
        bool is_wide = qualifier.dtype() == tf::DT_INT64;
        suffix += " in iteration " + std::to_string(is_wide ? qualifier.scalar<Int64>()()
                                                            : qualifier.scalar<int32_t>()());
      }
    }
    // Only the iteration: the frame's own id hashes automatic names, which differ between ranks.
    int64_t iteration = context->frame_iter().iter_id;
    if (iteration > 0 && !key_.empty()) suffix += " @" + std::to_string(iteration);
    return Status();
  }

  InlineProgress inline_progress_;
  GraphIdentity graph_;
  std::vector<int> dtypes_;
  size_t qualifier_count_ = 0;
  std::string key_;
  std::string origin_;
  std::vector<std::string> labels_;
  std::vector<const char*> label_pointers_;
};

// The attributes and the kernel of a collective that reduces.
#define REDUCING                      \
  Attr("reduction: int")              \
      .Attr("prescale: float = 1.0")  \
      .Attr("postscale: float = 1.0") \
      .Attr("wire: string = ''")

class ReducingKernel : public CollectiveKernel {
 public:
  ReducingKernel(tf::OpKernelConstruction* c, hvdtf_kind kind) : CollectiveKernel(c, kind) {
    float prescale, postscale;
    std::string wire;
    OP_REQUIRES_OK(c, c->GetAttr("reduction", &request_.reduction));
    OP_REQUIRES_OK(c, c->GetAttr("prescale", &prescale));
    OP_REQUIRES_OK(c, c->GetAttr("postscale", &postscale));
    OP_REQUIRES_OK(c, c->GetAttr("wire", &wire));
    request_.prescale = prescale;
    request_.postscale = postscale;
    request_.wire = hvdtf_dtype(wire.c_str());
  }
};

}  // namespace hvdtf_shim
