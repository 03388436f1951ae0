// TensorFlow's headers, and all that differs between its versions. C++14, for TensorFlow 1.15.
#pragma once

#include <string>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "hvdtf.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"

// build.py defines HVDTF_TENSORFLOW, as 115 for 1.15.
#if HVDTF_TENSORFLOW >= 215
#include "tensorflow/c/kernels.h"
#include "xla/stream_executor/stream.h"
#elif HVDTF_TENSORFLOW >= 211
#include "tensorflow/compiler/xla/stream_executor/stream.h"
#include "tensorflow/compiler/xla/stream_executor/stream_executor_internal.h"
#else
#include "tensorflow/stream_executor/stream.h"
#include "tensorflow/stream_executor/stream_executor_internal.h"
#endif

namespace hvdtf_shim {

namespace tf = tensorflow;

// TensorFlow's status type. Its namespace and the name of its success value differ by version.
using Status = std::decay_t<decltype(std::declval<tf::OpKernelContext>().status())>;

// The element type of DT_INT64, which is long long in 1.15 and int64_t later.
using Int64 = tf::EnumToDataType<tf::DT_INT64>::Type;

// MonitoredSession retries on Aborted and Unavailable, and takes OutOfRange for the end of the
// data, so none of those may stand for a lost peer.
inline Status to_status(int status, const std::string& message) {
  auto failure = [&](int code) { return Status(decltype(Status().code())(code), message); };
  switch (status) {
    case HVDTF_OK:
      return Status();
    case HVDTF_INVALID:
      return failure(tf::error::INVALID_ARGUMENT);
    case HVDTF_MISMATCH:
    case HVDTF_NOT_RUNNING:
      return failure(tf::error::FAILED_PRECONDITION);
    case HVDTF_CANCELLED:
      return failure(tf::error::CANCELLED);
    case HVDTF_EXHAUSTED:
      return failure(tf::error::RESOURCE_EXHAUSTED);
    default:
      return failure(tf::error::UNKNOWN);
  }
}

// The CUDA stream on which TensorFlow runs the ops of this kernel's GPU.
inline void* gpu_stream(tf::OpKernelContext* context) {
  tf::DeviceContext* device = context->op_device_context();
#if HVDTF_TENSORFLOW >= 215
  if (!device->IsPluggableDevice()) return device->stream()->platform_specific_handle().stream;
  std::unique_ptr<TF_Status, void (*)(TF_Status*)> status(TF_NewStatus(), TF_DeleteStatus);
  return TF_GetStream(reinterpret_cast<TF_OpKernelContext*>(context), status.get());
#else
  return device->stream()->implementation()->GpuStreamHack();
#endif
}

// The engine's code, or -1.
inline int engine_dtype(tf::DataType dtype) {
  if (dtype == tf::DT_HALF) return hvdtf_dtype("float16");
  if (dtype == tf::DT_FLOAT) return hvdtf_dtype("float32");
  if (dtype == tf::DT_DOUBLE) return hvdtf_dtype("float64");
  return hvdtf_dtype(tf::DataTypeString(dtype).c_str());
}

}  // namespace hvdtf_shim
