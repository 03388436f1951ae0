#pragma once

#include <optional>

#include "gpu/completion_thread.h"
#include "gpu/framework_device.h"
#include "transport/nccl/availability.h"
#include "transport/nccl/libraries.h"
#include "transport/nccl/nccl_transport.h"
#include "transport/shm/segment.h"
#include "transport/staged/staged_transport.h"

namespace hvdtf {

// Runs a process set's collectives whose tensors are on the GPU.
class GpuExecutor {
 public:
  using Libraries = GpuLibraries;

  GpuExecutor(const Libraries& libraries, const Topology& topology, SharedSegment& segment,
              Transport& host, PendingRequests& pending)
      : libraries_(libraries),
        topology_(topology),
        segment_(segment),
        host_(host),
        pending_(pending),
        device_(libraries.cuda) {}

  void mark_ready(Request& request) { device_.mark_ready(request); }

  // These run in the agreed order.
  void run(const Requests& requests, const JoinedRanks& joined);
  // Between batches: while the device has enough to do, waits for small requests to gather into
  // the next one. Ranks still cut their batches together, however long each of them waits.
  void let_requests_gather();
  // Finishes what is on the device, or aborts it after a fault, and frees our device memory.
  void shut_down();

 private:
  void start_completion_thread();
  bool is_worth_waiting();
  void connect_nccl();

  const Libraries libraries_;
  const Topology& topology_;
  SharedSegment& segment_;
  Transport& host_;
  PendingRequests& pending_;
  FrameworkDevice device_;

  std::optional<NcclLibrary> library_;
  std::optional<Communicator> communicator_;
  // Publishes the communicator to the completion thread.
  std::atomic<Communicator*> connected_{nullptr};
  std::optional<StagedTransport> staged_;
  std::optional<NcclTransport> nccl_;
  std::optional<CompletionThread> completion_;
};

}  // namespace hvdtf
