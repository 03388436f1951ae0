#pragma once

#include "gpu/gpu.h"
#include "order/desk.h"

namespace hvdtf {

// Runs one batch of committed keys, in step with the other ranks.
class Runner {
 public:
  Runner(const Channel& channel, const Gpu::Libraries& libraries, Host& host, Pending& pending,
         Desk& desk)
      : pipeline_(channel, host),
        pending_(pending),
        desk_(desk),
        gpu(libraries, pipeline_, pending) {}

  void run(const std::vector<Match>& matches);

 private:
  struct Refusal {
    Request* request;
    bool is_agreed;  // and so refused only because a rank has joined
  };

  void run_on_cpu(const Batch& batch);
  void run_allreduces(const Requests& requests);
  void end_join(Request& join);
  void refuse(const std::vector<Refusal>& refusals);
  void finish(Request& request);
  bool has_joined() const { return pipeline_.is_absent(pipeline_.topology.rank); }

  Pipeline pipeline_;
  Pending& pending_;
  Desk& desk_;
  uint64_t keys_run_ = 0;

 public:
  Gpu gpu;
};

}  // namespace hvdtf
