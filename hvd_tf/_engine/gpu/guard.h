#pragma once

#include <atomic>
#include <mutex>

#include "gpu/device.h"

namespace hvdtf {

// Keeps the outputs of failed NCCL calls from a framework that did not wait for them on the host.
//
// Aborting a communicator makes its kernels return with their outputs half written. The update
// that is queued behind them would run, and the script could save its result. So each such launch
// is followed by a kernel that traps once the guard is tripped. A trap ends the context's work, and
// every later CUDA call fails, the copy that a checkpoint needs among them.
//
// A job has one guard. Its few bytes are never freed, since a queued kernel may still read them.
class Guard {
 public:
  // Loading a kernel can wait for the device, so it precedes the first launch of NCCL's.
  void load(const Device& device);
  // Queues the kernel on the device's stream.
  void launch(const Device& device);
  // Any thread may call it, and must before it aborts a communicator. Returns whether the kernel
  // was ever launched.
  bool trip();

 private:
  std::mutex mutex_;
  void* kernel_ = nullptr;
  std::atomic<int>* is_tripped_ = nullptr;  // in pinned memory; stored before an abort
  std::atomic<bool> was_launched_{false};   // orders nothing
};

}  // namespace hvdtf
