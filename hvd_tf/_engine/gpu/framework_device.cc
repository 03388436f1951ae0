#include "gpu/framework_device.h"

namespace hvdtf {

void FrameworkDevice::mark_ready(Request& request) {
  try {
    std::unique_lock<std::mutex> lock(opening_);
    if (!driver_) driver_.emplace(driver_path_.c_str());
    cuda::Context context = nullptr;
    driver_->check(driver_->cuStreamGetCtx(request.stream, &context), "inspecting the stream");
    if (!device_) device_.emplace(*driver_, context);
    lock.unlock();
    if (context != device_->context) {
      throw Error(HVDTF_INVALID, "this rank has already used another GPU, and a rank has only one");
    }
    Device::Scope scope(*device_);
    if (!device_->is_capturing(request.stream)) {
      request.ready = device_->mark(request.stream);
      return;
    }
  } catch (const Error& error) {
    throw Error(HVDTF_INVALID, "cannot run on this GPU: ", error.what(),
                ". Pin one CUDA GPU with hvd.session_config(), or place the op on the CPU.");
  }
  throw Error(HVDTF_INVALID, "it cannot be captured in a CUDA graph. Call it outside the capture.");
}

}  // namespace hvdtf
