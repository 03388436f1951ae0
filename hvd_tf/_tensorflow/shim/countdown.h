// Tells Python how often a graph has come past a point. See ops/countdown.py.
#pragma once

#include <map>
#include <mutex>

#include "compat.h"

namespace hvdtf_shim {

REGISTER_OP("HvdTfCountdown").Attr("id: int").Attr("by: int").SetIsStateful();

// Python owns the numbers. An id that is not here, as in an imported graph, counts nothing.
struct Countdowns {
  std::mutex mutex;
  std::map<int64_t, int64_t*> remaining;

  static Countdowns& instance() {
    static Countdowns* countdowns = new Countdowns;
    return *countdowns;
  }
};

class CountdownKernel : public tf::OpKernel {
 public:
  explicit CountdownKernel(tf::OpKernelConstruction* c) : OpKernel(c) {
    OP_REQUIRES_OK(c, c->GetAttr("id", &id_));
    OP_REQUIRES_OK(c, c->GetAttr("by", &by_));
  }

  void Compute(tf::OpKernelContext*) override {
    Countdowns& all = Countdowns::instance();
    std::lock_guard<std::mutex> lock(all.mutex);
    auto found = all.remaining.find(id_);
    if (found != all.remaining.end()) *found->second -= by_;
  }

  bool IsExpensive() override { return false; }

 private:
  Int64 id_;
  Int64 by_;
};

REGISTER_KERNEL_BUILDER(Name("HvdTfCountdown").Device(tf::DEVICE_CPU), CountdownKernel);
REGISTER_KERNEL_BUILDER(Name("HvdTfCountdown").Device(tf::DEVICE_GPU), CountdownKernel);

}  // namespace hvdtf_shim

// Null removes the countdown.
extern "C" void hvdtf_shim_set_countdown(int64_t id, int64_t* remaining) {
  hvdtf_shim::Countdowns& all = hvdtf_shim::Countdowns::instance();
  std::lock_guard<std::mutex> lock(all.mutex);
  all.remaining.erase(id);
  if (remaining) all.remaining[id] = remaining;
}
