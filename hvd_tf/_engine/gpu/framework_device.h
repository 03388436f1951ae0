#pragma once

#include <optional>

#include "gpu/device.h"
#include "request/request.h"

namespace hvdtf {

// The GPU that the framework uses. It opens CUDA at the first request there, so a job without any
// needs no GPU libraries.
class FrameworkDevice {
 public:
  explicit FrameworkDevice(const std::string& driver_path) : driver_path_(driver_path) {}

  // On the submitting thread: marks the point in the framework's stream at which the inputs are
  // written and the outputs are free.
  void mark_ready(Request& request);

  // Only after a request has been marked.
  Device& operator*() { return *device_; }
  Device* operator->() { return &*device_; }

 private:
  const std::string driver_path_;
  std::mutex opening_;  // guards the making of the next two
  std::optional<cuda::Driver> driver_;
  std::optional<Device> device_;
};

}  // namespace hvdtf
