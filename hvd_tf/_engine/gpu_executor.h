#pragma once

#include <optional>

#include "gpu/completion_thread.h"
#include "transport/nccl/availability.h"
#include "transport/nccl/launch_order.h"
#include "transport/nccl/nccl_transport.h"
#include "transport/shm/segment.h"
#include "transport/staged/staged_transport.h"

namespace hvdtf {

// Runs the requests whose tensors are on the GPU. It opens CUDA at the first of them, so a job
// without any needs no GPU libraries.
class GpuExecutor {
 public:
  struct Libraries {
    std::string cuda, nccl, ptx;
    std::shared_ptr<LaunchOrder> order = std::make_shared<LaunchOrder>();  // of all the job's sets
  };

  GpuExecutor(const Libraries& libraries, const Topology& topology, SharedSegment& segment,
              Transport& host, PendingRequests& pending)
      : libraries_(libraries),
        topology_(topology),
        segment_(segment),
        host_(host),
        pending_(pending) {}

  // On the submitting thread: marks the point in the framework's stream at which the inputs are
  // written and the outputs are free.
  void mark_ready(Request& request);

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

  std::mutex opening_;  // guards the making of the next two
  std::optional<cuda::Driver> driver_;
  std::optional<Device> device_;

  std::optional<NcclLibrary> library_;
  std::optional<Communicator> communicator_;
  // Publishes the communicator to the completion thread.
  std::atomic<Communicator*> connected_{nullptr};
  std::optional<StagedTransport> staged_;
  std::optional<NcclTransport> nccl_;
  std::optional<CompletionThread> completion_;
};

}  // namespace hvdtf
