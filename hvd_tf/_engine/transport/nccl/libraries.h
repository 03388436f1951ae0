#pragma once

#include <memory>
#include <string>

#include "gpu/guard.h"
#include "transport/nccl/launch_order.h"

namespace hvdtf {

// What all of a job's process sets and messages share on the GPU.
struct GpuLibraries {
  std::string cuda, nccl, ptx;
  // Whether a request may be done once its work is queued. A tripped guard ends the framework's
  // context, which an elastic job needs to go on.
  bool may_finish_early;
  std::shared_ptr<Guard> guard = std::make_shared<Guard>();
  std::shared_ptr<LaunchOrder> order = std::make_shared<LaunchOrder>();
};

}  // namespace hvdtf
