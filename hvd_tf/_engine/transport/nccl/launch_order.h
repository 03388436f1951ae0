#pragma once

#include <set>
#include <tuple>

#include "gpu/device.h"
#include "transport/transport.h"
#include "util/fault.h"

namespace hvdtf {

// One order for the NCCL work of all process sets and messages. Kernels of two communicators can
// deadlock unless all ranks run them one after another in the same order, and each set's engine has
// only its own.
//
// Every batch gets a timestamp, and a rank launches batches in the order of their timestamps. The
// global set's come from counting its batches, which takes no message. For any other set, each
// member proposes a timestamp later than all that it knows of, and the latest proposal holds
// (Skeen's algorithm for atomic multicast). A message is like a batch of its two ranks.
class LaunchOrder {
 public:
  struct Proposal {
    uint64_t global;  // batches of the global set so far
    uint64_t clock;   // a logical one, which is 0 for those batches
  };
  // A proposal's two numbers, and two that break ties: the set and 0, or those of a message.
  using Timestamp = std::tuple<uint64_t, uint64_t, uint32_t, uint64_t>;

  // From its beginning until it is destroyed, nothing else launches, and its stream runs after the
  // earlier turns' work.
  class Turn {
   public:
    // A collective of the set, which returns once the turn has begun.
    Turn(LaunchOrder& order, const Topology& topology, Transport& host, const Fault& fault,
         Device& device);
    // For a message. It only proposes, and waits for nothing.
    Turn(LaunchOrder& order, int sender, uint64_t number, Device& device);
    Turn(const Turn&) = delete;
    ~Turn();

    Proposal proposal() const { return {std::get<0>(timestamp_), std::get<1>(timestamp_)}; }
    // Takes the other ranks' proposals, and returns the final timestamp.
    Timestamp agree(const std::vector<Proposal>& proposals);
    // Only once it is agreed.
    bool try_begin();
    // Takes an event that follows all of the turn's work.
    void end_with(const Device::Event& event);

   private:
    Turn(LaunchOrder& order, Device& device, uint32_t owner, uint64_t number);

    LaunchOrder& order_;
    Device& device_;
    Timestamp timestamp_;
  };

  // For a device whose work has ended.
  void retire(const Device& device);

 private:
  std::mutex mutex_;
  std::set<Timestamp> waiting_;  // proposed, agreed or launching
  uint64_t global_batches_ = 0;  // whose turn has ended
  uint64_t latest_global_ = 0, latest_clock_ = 0;
  Device::Event last_event_;
  const Device* last_device_ = nullptr;
};

}  // namespace hvdtf
