#include "transport/nccl/launch_order.h"

#include "transport/metadata.h"

namespace hvdtf {

LaunchOrder::Turn::Turn(LaunchOrder& order, Device& device, uint32_t owner, uint64_t number)
    : order_(order), device_(device) {
  std::lock_guard<std::mutex> lock(order.mutex_);
  if (owner == 0 && number == 0) {
    timestamp_ = {order.global_batches_ + 1, 0, 0, 0};
    order.latest_global_ = std::max(order.latest_global_, order.global_batches_ + 1);
  } else {
    timestamp_ = {order.latest_global_, ++order.latest_clock_, owner, number};
  }
  order.waiting_.insert(timestamp_);
}

LaunchOrder::Turn::Turn(LaunchOrder& order, const Topology& topology, Transport& host,
                        const Fault& fault, Device& device)
    : Turn(order, device, topology.set_id, 0) {
  if (topology.set_id != 0) {
    const auto all = gather_numbers(host, topology.size, {proposal().global, proposal().clock});
    std::vector<Proposal> proposals;
    for (size_t i = 0; i < all.size(); i += 2) proposals.push_back({all[i], all[i + 1]});
    agree(proposals);
  }
  poll_until([&] { return fault.check(), try_begin(); });
}

// The senders are scrambled, one to one. In their plain order, messages that go round a ring at the
// same time would each wait for the one before.
LaunchOrder::Turn::Turn(LaunchOrder& order, int sender, uint64_t number, Device& device)
    : Turn(order, device, sender * 0x9e3779b1u, number) {}

LaunchOrder::Timestamp LaunchOrder::Turn::agree(const std::vector<Proposal>& proposals) {
  std::lock_guard<std::mutex> lock(order_.mutex_);
  order_.waiting_.erase(timestamp_);
  auto& [global, clock, owner, number] = timestamp_;
  for (const Proposal& each : proposals) {
    global = std::max(global, each.global);
    clock = std::max(clock, each.clock);
  }
  order_.waiting_.insert(timestamp_);
  order_.latest_global_ = std::max(order_.latest_global_, global);
  order_.latest_clock_ = std::max(order_.latest_clock_, clock);
  return timestamp_;
}

// A proposal only grows, and a new one is later than any that is agreed, so the first stays first.
bool LaunchOrder::Turn::try_begin() {
  const auto [global, clock] = proposal();
  std::lock_guard<std::mutex> lock(order_.mutex_);
  if (*order_.waiting_.begin() != timestamp_) return false;
  // Another member has seen batches of the global set that have yet to reach this rank.
  if (clock != 0 && order_.global_batches_ < global) return false;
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
  order_.global_batches_ += proposal().clock == 0;
}

void LaunchOrder::retire(const Device& device) {
  std::lock_guard<std::mutex> lock(mutex_);
  if (last_device_ == &device) last_event_.reset();
}

}  // namespace hvdtf
