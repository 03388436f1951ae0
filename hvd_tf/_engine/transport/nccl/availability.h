// Whether a job's GPU tensors can go over NCCL. The engine and `python -m hvd_tf info` both ask
// here.
#pragma once

#include <optional>

#include "gpu/nccl_api.h"
#include "util/serialization.h"

namespace hvdtf {

// One rank's NCCL, if it has one that we can use.
struct NcclLibrary {
  // An empty path turns NCCL off.
  explicit NcclLibrary(const std::string& path);

  // What this rank tells the others before a transport is chosen, as one line of text.
  std::string facts(int rank, const std::string& hostname, const std::string& bus_id) const;

  std::optional<nccl::Api> api;
  std::string problem;  // why there is none
};

struct NcclAvailability {
  // Takes every rank's facts.
  explicit NcclAvailability(const Texts& facts);

  int oldest_version;
  std::optional<std::string> obstacle;
};

}  // namespace hvdtf
