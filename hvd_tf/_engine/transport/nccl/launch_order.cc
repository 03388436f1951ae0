#include "transport/nccl/launch_order.h"

#include "transport/metadata.h"

namespace hvdtf {

LaunchOrder::Turn::Turn(LaunchOrder& order, const Topology& topology, Transport& host,
                        const Fault& fault, Device& device)
    : order_(order), device_(device) {
  {
    std::lock_guard<std::mutex> lock(order.mutex_);
    if (topology.set_id == 0) {
      timestamp_ = {order.global_batches_ + 1, 0, 0};
      order.latest_global_ = std::max(order.latest_global_, order.global_batches_ + 1);
    } else {
      timestamp_ = {order.latest_global_, ++order.latest_clock_, topology.set_id};
    }
    order.waiting_.insert(timestamp_);
  }
  try {
    if (topology.set_id != 0) agree(topology, host);
    poll_until([&] { return fault.check(), begin(); });
  } catch (...) {
    std::lock_guard<std::mutex> lock(order.mutex_);
    order.waiting_.erase(timestamp_);
    throw;
  }
}

void LaunchOrder::Turn::agree(const Topology& topology, Transport& host) {
  auto [global, clock, set] = timestamp_;
  const std::vector<uint64_t> proposals = gather_numbers(host, topology.size, {global, clock});
  for (size_t i = 0; i < proposals.size(); i += 2) {
    global = std::max(global, proposals[i]);
    clock = std::max(clock, proposals[i + 1]);
  }
  std::lock_guard<std::mutex> lock(order_.mutex_);
  order_.waiting_.erase(timestamp_);
  order_.waiting_.insert(timestamp_ = {global, clock, set});
  order_.latest_global_ = std::max(order_.latest_global_, global);
  order_.latest_clock_ = std::max(order_.latest_clock_, clock);
}

// A proposal only grows, and a new one is later than any that is agreed, so the first stays first.
bool LaunchOrder::Turn::begin() {
  const auto [global, clock, set] = timestamp_;
  std::lock_guard<std::mutex> lock(order_.mutex_);
  if (*order_.waiting_.begin() != timestamp_) return false;
  // Another member has seen batches of the global set that have yet to reach this rank.
  if (set != 0 && order_.global_batches_ < global) return false;
  if (order_.last_event_ && order_.last_device_ != &device_) device_.follow(order_.last_event_);
  return true;
}

void LaunchOrder::Turn::end_with(const Device::Event& event) {
  std::lock_guard<std::mutex> lock(order_.mutex_);
  order_.last_event_ = event;
  order_.last_device_ = &device_;
}

LaunchOrder::Turn::~Turn() {
  std::lock_guard<std::mutex> lock(order_.mutex_);
  order_.waiting_.erase(timestamp_);
  order_.global_batches_ += std::get<2>(timestamp_) == 0;
}

void LaunchOrder::retire(const Device& device) {
  std::lock_guard<std::mutex> lock(mutex_);
  if (last_device_ == &device) last_event_.reset();
}

}  // namespace hvdtf
