#include "gpu/device.h"

namespace hvdtf {

Device::Scope::Scope(const cuda::Driver& driver, cuda::Context context) : driver_(driver) {
  driver_.check(driver_.cuCtxPushCurrent(context), "entering the framework's context");
  exchange_capture_mode();
}

Device::Scope::~Scope() {
  exchange_capture_mode();
  cuda::Context popped;
  driver_.cuCtxPopCurrent(&popped);
}

void Device::Scope::exchange_capture_mode() {
  if (auto exchange = driver_.cuThreadExchangeStreamCaptureMode) exchange(&capture_mode_);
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

bool Device::is_capturing(cuda::Stream on) const {
  int status = cuda::kNotCapturing;
  if (driver.cuStreamIsCapturing)
    driver.check(driver.cuStreamIsCapturing(on, &status), "inspecting the stream");
  return status != cuda::kNotCapturing;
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

void Device::follow(const Event& event, cuda::Stream on) const {
  driver.check(driver.cuStreamWaitEvent(on, event.get(), 0), "queueing a wait");
}

bool Device::has_passed(const Event& event) const {
  int result = driver.cuEventQuery(event.get());
  if (result != cuda::kNotReady) driver.check(result, "running queued work");
  return result == 0;
}

void Device::record(cuda::Event callers) const {
  driver.check(driver.cuEventRecord(callers, stream), "recording an event");
}

void Device::copy(char* to, const char* from, size_t bytes) const {
  driver.check(driver.cuMemcpyAsync(to, from, bytes, stream), "copying");
}

void Device::fill_with_zeros(char* to, size_t bytes) const {
  driver.check(driver.cuMemsetD8Async(to, 0, bytes, stream), "filling memory");
}

void Device::drain() {
  Scope scope(*this);
  const auto deadline = Clock::now() + 2s;
  await(mark(stream), [&] {
    if (Clock::now() > deadline) throw Error(HVDTF_ENDED, "the GPU does not stop");
  });
}

}  // namespace hvdtf
