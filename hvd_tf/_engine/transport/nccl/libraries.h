#pragma once

#include <memory>
#include <string>

#include "transport/nccl/launch_order.h"

namespace hvdtf {

// What all of a job's process sets and messages share on the GPU.
struct GpuLibraries {
  std::string cuda, nccl, ptx;
  std::shared_ptr<LaunchOrder> order = std::make_shared<LaunchOrder>();
};

}  // namespace hvdtf
