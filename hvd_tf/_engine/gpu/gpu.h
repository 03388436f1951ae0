#pragma once

#include <optional>

#include "gpu/direct.h"
#include "gpu/finisher.h"
#include "gpu/staged.h"

namespace hvdtf {

// Runs the requests whose tensors are on the GPU. It opens CUDA at the first of them, so a job
// without any needs no GPU libraries.
class Gpu {
 public:
  Gpu(const hvdtf_config& config, Pipeline& pipeline, Pending& pending);

  // On the submitting thread: marks the point in the framework's stream at which the inputs are
  // written and the outputs are free.
  void mark_ready(Request& request);

  // These run on the engine's thread, in the agreed order.
  void run(const Requests& allreduces, const Requests& copies);
  // Finishes what is on the device, or aborts it after a fault, and frees our device memory.
  void shut_down();

 private:
  void choose_transport();
  void run_allreduces(const Requests& requests);
  void run_copies(const Requests& requests);
  Staged& staged();

  const std::string cuda_path_, nccl_path_, ptx_;
  Pipeline& pipeline_;
  Pending& pending_;

  std::mutex opening_;  // guards the making of the next two
  std::optional<cuda::Driver> driver_;
  std::optional<Device> device_;

  std::optional<nccl::Api> nccl_;
  std::optional<Communicator> communicator_;
  std::optional<Direct> direct_;
  std::optional<Staged> staged_;
  std::optional<Finisher> finisher_;
};

}  // namespace hvdtf
