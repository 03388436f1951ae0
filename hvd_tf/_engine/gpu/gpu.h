#pragma once

#include <optional>

#include "gpu/direct.h"
#include "gpu/finisher.h"
#include "gpu/staged.h"
#include "move/batch.h"

namespace hvdtf {

// Runs the requests whose tensors are on the GPU. It opens CUDA at the first of them, so a job
// without any needs no GPU libraries.
class Gpu {
 public:
  struct Libraries {
    std::string cuda, nccl, ptx;
  };

  Gpu(const Libraries& libraries, Pipeline& pipeline, Pending& pending);

  // On the submitting thread: marks the point in the framework's stream at which the inputs are
  // written and the outputs are free.
  void mark_ready(Request& request);

  // These run in the agreed order.
  void run(const Batch& batch);
  // Finishes what is on the device, or aborts it after a fault, and frees our device memory.
  void shut_down();

 private:
  void choose_transport();
  void move(const Batch& batch, Direct* direct, const std::function<Staged&()>& staged);
  // Outputs that were allocated only now may still be in use by work on the framework's stream.
  void follow_allocation(const Request& request);
  Staged& staged();

  const Libraries libraries_;
  Pipeline& pipeline_;
  Pending& pending_;

  std::mutex opening_;  // guards the making of the next two
  std::optional<cuda::Driver> driver_;
  std::optional<Device> device_;

  bool has_chosen_ = false;
  // Publishes the communicator to the finisher's thread.
  std::atomic<Communicator*> connected_{nullptr};
  std::optional<nccl::Api> nccl_;
  std::optional<Communicator> communicator_;
  std::optional<Direct> direct_;
  std::optional<Staged> staged_;
  std::optional<Finisher> finisher_;
};

}  // namespace hvdtf
