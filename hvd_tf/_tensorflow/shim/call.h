// One run of a collective op: tensors in, a request to the engine, and tensors out.
#pragma once

#include <cstring>
#include <functional>
#include <memory>
#include <vector>

#include "cancellation.h"
#include "compat.h"
#include "inline_progress.h"

namespace hvdtf_shim {

// Recycles large outputs. TensorFlow's own allocator maps them afresh in every step, and the page
// faults cost more than the sum.
class PoolAllocator : public tf::Allocator {
 public:
  static constexpr size_t kSmallestBytes = 128 << 10;

  static PoolAllocator* instance() {
    static PoolAllocator* allocator = new PoolAllocator;
    return allocator;
  }
  std::string Name() override { return "hvd_tf"; }
  void* AllocateRaw(size_t, size_t bytes) override { return hvdtf_pool_take(bytes); }
  void DeallocateRaw(void* buffer) override { hvdtf_pool_return(buffer); }
};

// Strings travel as a length and then the bytes, so that lists of them can be concatenated.
inline std::string encode_strings(const tf::Tensor& tensor) {
  std::string encoded;
  auto strings = tensor.flat<tf::tstring>();
  for (int64_t i = 0; i < strings.size(); ++i) {
    uint64_t size = strings(i).size();
    encoded.append(reinterpret_cast<const char*>(&size), sizeof size);
    encoded.append(strings(i).data(), size);
  }
  return encoded;
}

inline void decode_strings(const char* encoded, tf::Tensor& tensor) {
  auto strings = tensor.flat<tf::tstring>();
  for (int64_t i = 0; i < strings.size(); ++i) {
    uint64_t size;
    std::memcpy(&size, encoded, sizeof size);
    strings(i).assign(encoded + sizeof size, size);
    encoded += sizeof size + size;
  }
}

// Where one run's outputs come from. By default each has the shape of its input.
struct Outputs {
  bool have_other_rows = false;  // dimension 0 depends on the peers, so the engine asks for memory
  bool are_the_inputs = false;   // nothing is written, as on the root of a broadcast
  bool are_none = false;         // as for a send
  bool is_received = false;      // input 0 holds no data, but the one output's shape
  Int64* first_rows = nullptr;   // if set, receives where this rank's rows start in each output
  std::function<void(hvdtf_request&)> amend;  // if set, changes the request's tensors at the end
};

class Call {
 public:
  // `request` holds everything but the tensors and the callbacks.
  static void start(tf::OpKernelContext* context, hvdtf_request request,
                    const std::vector<int>& dtypes, Outputs outputs, bool is_eager,
                    InlineProgress& history, tf::AsyncOpKernel::DoneCallback done) {
    auto call = std::make_unique<Call>();
    call->context_ = context;
    call->on_gpu_ = request.on_gpu;
    call->outputs_ = outputs;
    Tensors tensors(dtypes.size());
    Dimensions dimensions;
    OP_REQUIRES_OK_ASYNC(context, call->describe(dtypes, tensors, dimensions), done);

    call->done_ = std::move(done);
    call->cancellation_.watch(context->cancellation_manager());
    request.inline_progress = call->run_.begin(history) || is_eager;
    request.tensors = tensors.data();
    request.tensor_count = tensors.size();
    if (outputs.amend) outputs.amend(request);
    request.context = call.release();  // finish() takes it back
    request.allocate = [](void* self, size_t index, int64_t rows, int64_t first, size_t bytes) {
      return static_cast<Call*>(self)->allocate_ragged(index, rows, first, bytes);
    };
    request.is_cancelled = [](void* self) -> int {
      return static_cast<Call*>(self)->cancellation_.has_happened();
    };
    request.done = [](void* self, int status, const char* message) {
      static_cast<Call*>(self)->finish(status, message);
    };
    hvdtf_submit(&request);
  }

 private:
  using Tensors = absl::InlinedVector<hvdtf_tensor, 2>;
  using Dimensions = absl::InlinedVector<int64_t, 8>;
  struct Strings {
    std::string input;
    std::string output;
  };

  static char* data(const tf::Tensor& tensor) {
    return const_cast<char*>(tensor.tensor_data().data());
  }

  Status describe(const std::vector<int>& dtypes, Tensors& tensors, Dimensions& dimensions) {
    const int count = tensors.size();
    for (int i = 0; i < count; ++i) {
      const tf::Tensor& input = context_->input(i);
      hvdtf_tensor& tensor = tensors[i];
      tensor.dtype = dtypes[i];
      if (outputs_.is_received) {
        tensor.ndim = input.NumElements();
        for (int d = 0; d < tensor.ndim; ++d) dimensions.push_back(input.flat<Int64>()(d));
        continue;
      }
      for (int d = 0; d < input.dims(); ++d) dimensions.push_back(input.dim_size(d));
      tensor.ndim = input.dims();
      if (input.dtype() == tf::DT_STRING) {
        strings_.resize(count);
        strings_[i].input = encode_strings(input);
        tensor.input = strings_[i].input.data();
        tensor.bytes = strings_[i].input.size();
        continue;
      }
      tensor.input = data(input);
      tensor.bytes = input.tensor_data().size();
      if (outputs_.have_other_rows || outputs_.are_none) continue;
      tf::Tensor* output;
      if (outputs_.are_the_inputs) {
        context_->set_output(i, input);
        output = context_->mutable_output(i);
      } else if (!context_->forward_input_to_output_with_shape(i, i, input.shape(), &output)) {
        TF_RETURN_IF_ERROR(allocate(i, input.shape(), &output));
      }
      tensor.output = data(*output);
    }
    const int64_t* shape = dimensions.data();
    for (hvdtf_tensor& tensor : tensors) {
      tensor.shape = shape;
      shape += tensor.ndim;
    }
    return Status();
  }

  Status allocate(int index, const tf::TensorShape& shape, tf::Tensor** output) {
    tf::DataType dtype = context_->expected_output_dtype(index);
    size_t bytes = shape.num_elements() * tf::DataTypeSize(dtype);
    // Memory that a GPU will read must come from TensorFlow, which pins it.
    if (on_gpu_ || bytes < PoolAllocator::kSmallestBytes ||
        context_->output_alloc_attr(index).gpu_compatible()) {
      return context_->allocate_output(index, shape, output);
    }
    tf::Tensor pooled(PoolAllocator::instance(), dtype, shape);
    if (!pooled.IsInitialized()) {
      return to_status(HVDTF_EXHAUSTED, context_->op_kernel().name() +
                                            ": out of memory for an output of " +
                                            std::to_string(bytes) + " bytes");
    }
    context_->set_output(index, pooled);
    *output = context_->mutable_output(index);
    return Status();
  }

  tf::TensorShape output_shape(int index, int64_t rows) const {
    const tf::Tensor& input = context_->input(index);
    tf::TensorShape shape = outputs_.is_received ? tf::TensorShape() : input.shape();
    if (outputs_.have_other_rows) shape.set_dim(0, rows);
    for (int d = 0; outputs_.is_received && d < input.NumElements(); ++d) {
      shape.AddDim(d == 0 ? rows : input.flat<Int64>()(d));
    }
    return shape;
  }

  void* allocate_ragged(int index, int64_t rows, int64_t first_row, size_t bytes) try {
    if (outputs_.first_rows) outputs_.first_rows[index] = first_row;
    tf::Tensor* output;
    if (!allocate(index, output_shape(index, rows), &output).ok()) return nullptr;
    if (output->dtype() != tf::DT_STRING) return data(*output);
    if (outputs_.is_received) strings_.resize(1);
    strings_[index].output.resize(bytes);
    return &strings_[index].output[0];
  } catch (const std::bad_alloc&) {
    return nullptr;
  }

  void finish(int status, const char* message) {
    std::unique_ptr<Call> self(this);
    cancellation_.stop_watching();
    run_.end();
    if (status != HVDTF_OK) context_->SetStatus(to_status(status, message));
    for (size_t i = 0; i < strings_.size() && status == HVDTF_OK; ++i) {
      if (strings_[i].output.empty()) continue;
      decode_strings(strings_[i].output.data(), *context_->mutable_output(i));
    }
    done_();
  }

  tf::OpKernelContext* context_;
  tf::AsyncOpKernel::DoneCallback done_;
  Cancellation cancellation_;
  bool on_gpu_;
  Outputs outputs_;
  InlineProgress::Run run_;
  std::vector<Strings> strings_;
};

}  // namespace hvdtf_shim
