#pragma once

#include <set>
#include <tuple>

#include "gpu/device.h"
#include "transport/transport.h"
#include "util/fault.h"

namespace hvdtf {

// One order for the NCCL work of all process sets. Kernels of two communicators can deadlock unless
// all ranks run them one after another in the same order, and each set's engine has only its own.
//
// Every batch gets a timestamp, and a rank launches batches in the order of their timestamps. The
// global set's come from counting its batches, which takes no message. For any other set, each
// member proposes a timestamp later than all that it knows of, and the latest proposal holds
// (Skeen's algorithm for atomic multicast).
class LaunchOrder {
  // Batches of the global set so far, a logical clock that is 0 for those batches, and the set.
  using Timestamp = std::tuple<uint64_t, uint64_t, int>;

 public:
  // While it lives, only this set launches, and its stream runs after the earlier turns' work.
  class Turn {
   public:
    // A collective of the set.
    Turn(LaunchOrder& order, const Topology& topology, Transport& host, const Fault& fault,
         Device& device);
    Turn(const Turn&) = delete;
    ~Turn();

    // Takes an event that follows all of the turn's work.
    void end_with(const Device::Event& event);

   private:
    void agree(const Topology& topology, Transport& host);
    bool begin();

    LaunchOrder& order_;
    Device& device_;
    Timestamp timestamp_;
  };

  // For a set whose work on the device has ended.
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
