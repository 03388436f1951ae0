#include "gpu/device.h"

namespace hvdtf {

Device::Scope::Scope(const Device& device) : driver_(device.driver) {
  driver_.check(driver_.cuCtxPushCurrent(device.context), "entering the framework's context");
}

Device::Scope::~Scope() {
  cuda::Context popped;
  driver_.cuCtxPopCurrent(&popped);
}

Device::Device(const cuda::Driver& driver, cuda::Context context)
    : driver(driver), context(context) {
  Scope scope(*this);
  // The highest priority, so that the exchange does not queue behind the backward pass.
  int lowest = 0, highest = 0;
  driver.check(driver.cuCtxGetStreamPriorityRange(&lowest, &highest), "reading priorities");
  driver.check(driver.cuStreamCreateWithPriority(&stream, cuda::kStreamNonBlocking, highest),
               "creating a stream");
}

Device::~Device() {
  for (cuda::Event event : spare_events_) driver.cuEventDestroy(event);
  driver.cuStreamDestroy(stream);
}

std::string Device::bus_id() const {
  int ordinal = 0;
  char id[32] = "";
  driver.check(driver.cuCtxGetDevice(&ordinal), "finding the GPU");
  driver.check(driver.cuDeviceGetPCIBusId(id, sizeof id, ordinal), "finding the GPU");
  return id;
}

Device::Event Device::mark(cuda::Stream on) {
  cuda::Event raw = nullptr;
  if (std::lock_guard<std::mutex> lock(mutex_); !spare_events_.empty()) {
    raw = spare_events_.back();
    spare_events_.pop_back();
  }
  if (!raw) driver.check(driver.cuEventCreate(&raw, cuda::kEventDisableTiming), "making an event");
  // Recording an event again does not affect waits that are already queued.
  Event event(raw, [this](cuda::Event spare) {
    std::lock_guard<std::mutex> lock(mutex_);
    spare_events_.push_back(spare);
  });
  driver.check(driver.cuEventRecord(raw, on), "recording an event");
  return event;
}

void Device::follow(const Event& event) const {
  driver.check(driver.cuStreamWaitEvent(stream, event.get(), 0), "queueing a wait");
}

bool Device::has_passed(const Event& event) const {
  int result = driver.cuEventQuery(event.get());
  if (result != cuda::kNotReady) driver.check(result, "running queued work");
  return result == 0;
}

}  // namespace hvdtf
