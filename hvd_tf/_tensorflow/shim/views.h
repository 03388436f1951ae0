// Tensors over memory that belongs to something else, and copies between them.
#pragma once

#include <cstring>
#include <future>
#include <memory>

#include "compat.h"
#include "tensorflow/core/common_runtime/dma_helper.h"
#include "tensorflow/core/framework/allocation_description.pb.h"

namespace hvdtf_shim {

// TensorFlow writes in place only to a buffer that has one reference and says that it owns its
// memory. Each view has a count of its own, so several can be written in place.
enum class Access { kReadOnly, kInPlace };

class View : public tf::TensorBuffer {
 public:
  // `owner` keeps the memory alive.
  static tf::Tensor make(std::shared_ptr<void> owner, void* data, tf::DataType dtype,
                         const tf::TensorShape& shape, Access access) {
    size_t bytes = shape.num_elements() * tf::DataTypeSize(dtype);
    tf::core::RefCountPtr<View> view(new View(std::move(owner), data, bytes, access));
    return tf::Tensor(dtype, shape, view.get());
  }

  // The elements of `tensor` from `first` on. A view of a view refers only to their owner.
  static tf::Tensor of(const tf::Tensor& tensor, int64_t first, const tf::TensorShape& shape,
                       Access access) {
    std::shared_ptr<void> owner = owner_of(tensor);
    if (!owner) owner = std::make_shared<tf::Tensor>(tensor);
    if (shape.num_elements() == 0) first = 0;  // TensorFlow checks even an empty one's alignment
    char* data = address(tensor) + first * tf::DataTypeSize(tensor.dtype());
    return make(std::move(owner), data, tensor.dtype(), shape, access);
  }

  // Null unless the tensor is a view.
  static std::shared_ptr<void> owner_of(const tf::Tensor& tensor) {
    auto* view = dynamic_cast<const View*>(tf::DMAHelper::buffer(&tensor));
    return view ? view->owner_ : nullptr;
  }

  static char* address(const tf::Tensor& tensor) {
    return const_cast<char*>(tensor.tensor_data().data());
  }

  size_t size() const override { return bytes_; }
  tf::TensorBuffer* root_buffer() override { return this; }
  bool OwnsMemory() const override { return access_ == Access::kInPlace; }
  void FillAllocationDescription(tf::AllocationDescription* description) const override {
    description->set_requested_bytes(bytes_);
  }

 private:
  View(std::shared_ptr<void> owner, void* data, size_t bytes, Access access)
      : TensorBuffer(data), owner_(std::move(owner)), bytes_(bytes), access_(access) {}

  std::shared_ptr<void> owner_;
  size_t bytes_;
  Access access_;
};

// Tensor::RefCountIsOne, which is private in TensorFlow 1.15.
inline bool is_only_reference(tf::Tensor& tensor) {
  tf::TensorBuffer* buffer = tf::DMAHelper::buffer(&tensor);
  return buffer && buffer->RefCountIsOne() && buffer->root_buffer()->RefCountIsOne() &&
         buffer->OwnsMemory();
}

// Does nothing if the two are the same memory. On a GPU, it only queues the copy on the stream.
inline Status copy_elements(tf::OpKernelContext* context, const tf::Tensor& from, tf::Tensor to) {
  if (View::address(from) == View::address(to) || from.NumElements() == 0) return Status();
  if (!context->op_device_context()) {
    std::memcpy(View::address(to), View::address(from), from.TotalBytes());
    return Status();
  }
  auto queued = std::make_shared<std::promise<Status>>();
  context->device()->CopyTensorInSameDevice(
      &from, &to, context->op_device_context(),
      [queued](const Status& status) { queued->set_value(status); });
  return queued->get_future().get();
}

}  // namespace hvdtf_shim
