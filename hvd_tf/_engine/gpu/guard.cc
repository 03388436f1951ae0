#include "gpu/guard.h"

namespace hvdtf {
namespace {

// if (*is_tripped) __trap();
constexpr char kPtx[] = R"(
.version 6.0
.target sm_35
.address_size 64
.visible .entry hvdtf_guard(.param .u64 is_tripped) {
  .reg .b64 address;
  .reg .b32 value;
  .reg .pred must_trap;
  ld.param.u64 address, [is_tripped];
  ld.volatile.u32 value, [address];
  setp.ne.u32 must_trap, value, 0;
  @must_trap trap;
  ret;
}
)";

}  // namespace

void Guard::load(const Device& device) {
  std::lock_guard<std::mutex> lock(mutex_);
  if (is_tripped_) return;
  const cuda::Driver& driver = device.driver;
  void* module = nullptr;
  char* flag = nullptr;  // with unified addressing, the device reads it at the same address
  driver.check(driver.cuModuleLoadData(&module, kPtx), "loading our kernels");
  driver.check(driver.cuModuleGetFunction(&kernel_, module, "hvdtf_guard"), "finding a kernel");
  driver.check(driver.cuMemHostAlloc(&flag, sizeof *is_tripped_, 0), "pinning memory");
  is_tripped_ = new (flag) std::atomic<int>(0);
}

void Guard::launch(const Device& device) {
  was_launched_ = true;
  void* arguments[] = {&is_tripped_};
  device.driver.check(
      device.driver.cuLaunchKernel(kernel_, 1, 1, 1, 1, 1, 1, 0, device.stream, arguments, nullptr),
      "launching a kernel");
}

bool Guard::trip() {
  std::lock_guard<std::mutex> lock(mutex_);
  if (is_tripped_ && !is_tripped_->exchange(1) && was_launched_) {
    announce(
        "the job has failed. If a collective was unfinished on this rank's GPU, its CUDA calls now "
        "fail too, so that no wrong value can be saved.");
  }
  return was_launched_;
}

}  // namespace hvdtf
