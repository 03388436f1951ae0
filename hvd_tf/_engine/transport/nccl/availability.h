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

  bool has_bfloat16() const;

  std::optional<nccl::Api> api;
  std::string problem;  // why there is none
};

struct NcclAvailability {
  // Takes the facts of a process set's ranks, and their numbers in the job if those differ.
  explicit NcclAvailability(const Texts& facts, const std::vector<int>& job_ranks = {});

  std::optional<std::string> obstacle;
};

void announce_staging(const std::string& what, const std::string& obstacle);

}  // namespace hvdtf
