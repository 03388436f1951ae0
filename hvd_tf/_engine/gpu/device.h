#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "gpu/driver.h"
#include "util/polling.h"

namespace hvdtf {

// This rank's GPU, through the framework's context, and our stream on it.
class Device {
 public:
  // Goes back to the device for reuse when its last owner releases it.
  using Event = std::shared_ptr<void>;

  // Makes the context current on this thread, as every other call here needs. It also relaxes the
  // thread's capture mode, or polling an event would break another thread's capture of a graph.
  class Scope {
   public:
    explicit Scope(const Device& device) : Scope(device.driver, device.context) {}
    Scope(const cuda::Driver& driver, cuda::Context context);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    void exchange_capture_mode();

    const cuda::Driver& driver_;
    int capture_mode_ = cuda::kCaptureRelaxed;
  };

  Device(const cuda::Driver& driver, cuda::Context context);
  Device(const Device&) = delete;
  ~Device();

  std::string bus_id() const;
  bool is_capturing(cuda::Stream on) const;
  // Marks all that has been queued on a stream so far.
  Event mark(cuda::Stream on);
  // Makes a stream wait, by default ours. The calling thread does not.
  void follow(const Event& event, cuda::Stream on) const;
  void follow(const Event& event) const { follow(event, stream); }
  bool has_passed(const Event& event) const;
  // These queue work on our stream.
  void record(cuda::Event callers) const;
  void copy(char* to, const char* from, size_t bytes) const;
  void fill_with_zeros(char* to, size_t bytes) const;

  // Blocks this thread, calling check() all the while, which may throw to give up.
  template <class Check>
  void await(const Event& event, Check check) const {
    poll_until([&] { return has_passed(event) || (check(), false); });
  }
  // After a fault: waits a short while for our stream to end, since the framework frees the tensors
  // as soon as their requests fail.
  void drain();

  const cuda::Driver& driver;
  const cuda::Context context;
  cuda::Stream stream = nullptr;

 private:
  std::mutex mutex_;
  std::vector<cuda::Event> spare_events_;
};

}  // namespace hvdtf
