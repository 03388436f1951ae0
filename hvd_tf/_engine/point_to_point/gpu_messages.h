#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <map>

#include "gpu/framework_device.h"
#include "request/pending.h"
#include "transport/nccl/availability.h"
#include "transport/nccl/communicator.h"
#include "transport/nccl/libraries.h"
#include "transport/shm/segment.h"

namespace hvdtf {

// Moves the bytes of messages in device memory, once the protocol has matched them on the host.
//
// NCCL has no tags, cannot withdraw a call, and holds the GPU until the peer makes the matching
// one. So it sees only matched messages, each in a turn of the LaunchOrder that both ranks share.
// Each pair of ranks has a communicator of its own, since making one takes all of its members.
//
// A thread of its own does all that waits, so that the protocol can go on answering peers.
class GpuMessages {
  struct Pair;

 public:
  // What each of the two ranks tells the other before a launch.
  struct Terms {
    LaunchOrder::Proposal proposal;
    nccl::UniqueId id;  // only the lower rank's counts
  };
  // A message that goes over NCCL. Later turns wait until it is launched or destroyed.
  struct Transfer {
    Request* request;
    Pair* pair;
    Terms terms;
    std::unique_ptr<LaunchOrder::Turn> turn;
  };
  // A message that goes through host memory.
  struct Staged {
    static Staged of(Request& request) {
      return {&request, std::unique_ptr<char[]>(new char[request.tensors[0].bytes])};
    }

    Request* request;
    std::unique_ptr<char[]> bytes;
  };

  // The topology and the segment are the global set's.
  GpuMessages(const GpuLibraries& libraries, const Topology& topology, SharedSegment& segment,
              PendingRequests& pending);

  // Any thread may call this one. The others belong to the protocol's thread.
  void mark_ready(Request& request) { device_.mark_ready(request); }
  // An output that is allocated only now may still be in use by work on the framework's stream.
  void mark_allocation(Request& receive);

  // What a sender tells the receiver about its NCCL and its GPU.
  const std::string& facts();
  bool can_use_nccl(int sender, const std::string& senders_facts);
  // `number` is the message's, as its sender counts.
  Transfer propose(Request& request, uint64_t number);
  // Finishes the request in time. The peer must make the same call.
  void launch(Transfer transfer, const Terms& peers_terms);

  // Copies a receive's bytes to the device, and then finishes it.
  void upload(Staged receive);
  // Copies a send's bytes from the device. take_downloads() then returns them.
  void download(Request& send);
  std::deque<Staged> take_downloads();
  bool is_downloading() const { return downloading_ > 0; }

  // For a peer with which no more will be launched. It must make the same call.
  void disconnect(int peer);
  // Finishes what has been handed over, or aborts it after a fault.
  void shut_down();

 private:
  struct Pair {
    nccl::UniqueId id{};
    std::optional<Communicator> communicator;
    // Transfers that the thread has yet to finish. At zero, it has let go of the communicator.
    std::atomic<size_t> unfinished{0};
    std::future<void> closed;
  };

  template <class Add>
  void hand_over(Add add);
  void run();
  // Returns whether there was anything that could start.
  bool run_next();
  void run_transfer(Transfer transfer);
  void run_copy(Staged staged);
  void close(Pair& pair);

  const GpuLibraries libraries_;
  const Topology& topology_;
  SharedSegment& segment_;
  PendingRequests& pending_;
  FrameworkDevice device_;

  std::optional<NcclLibrary> library_;
  std::string facts_;
  bool has_announced_ = false;
  std::map<int, Pair> pairs_;  // by peer
  size_t downloading_ = 0;

  std::mutex mutex_;  // guards these four
  std::map<LaunchOrder::Timestamp, Transfer> transfers_;
  std::deque<Staged> copies_, downloads_;
  bool is_stopping_ = false;
  std::condition_variable changed_;
  std::atomic<bool> has_stopped_{false};  // follows the thread's last use of any communicator
  std::thread thread_;
};

}  // namespace hvdtf
