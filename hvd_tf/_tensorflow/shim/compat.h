// TensorFlow's headers, and all that differs between its versions. C++14, for TensorFlow 1.15.
#pragma once

#include <string>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "hvdtf.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace hvdtf_shim {

namespace tf = tensorflow;

// Its namespace and the name of its success value have both changed.
using Status = std::decay_t<decltype(std::declval<tf::OpKernelContext>().status())>;

// MonitoredSession retries on Aborted and Unavailable, and takes OutOfRange for the end of the
// data, so none of those may stand for a lost peer.
inline Status to_status(int status, const std::string& message) {
  switch (status) {
    case HVDTF_OK:
      return Status();
    case HVDTF_INVALID:
      return tf::errors::InvalidArgument(message);
    case HVDTF_MISMATCH:
    case HVDTF_NOT_RUNNING:
      return tf::errors::FailedPrecondition(message);
    case HVDTF_CANCELLED:
      return tf::errors::Cancelled(message);
    case HVDTF_EXHAUSTED:
      return tf::errors::ResourceExhausted(message);
    default:
      return tf::errors::Unknown(message);
  }
}

// The engine's code, or -1.
inline int engine_dtype(tf::DataType dtype) {
  if (dtype == tf::DT_HALF) return hvdtf_dtype("float16");
  if (dtype == tf::DT_FLOAT) return hvdtf_dtype("float32");
  if (dtype == tf::DT_DOUBLE) return hvdtf_dtype("float64");
  return hvdtf_dtype(tf::DataTypeString(dtype).c_str());
}

}  // namespace hvdtf_shim
