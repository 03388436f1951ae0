#include "transport/nccl/availability.h"

#include <climits>
#include <cstdlib>
#include <map>

namespace hvdtf {
namespace {
std::string variable(const char* name) { return std::getenv(name) ? std::getenv(name) : ""; }
}  // namespace

NcclLibrary::NcclLibrary(const std::string& path) : problem("HVD_TF_NCCL is none") {
  try {
    if (!path.empty()) api.emplace(path.c_str());
  } catch (const Error& error) {
    problem = error.what();
  }
}

// The version, then the GPU's identity. Without NCCL: 0, then the problem.
std::string NcclLibrary::facts(int rank, const std::string& hostname,
                               const std::string& bus_id) const {
  if (!api) return "0 " + problem;
  if (api->version >= nccl::kWithSharedGpus && variable("NCCL_MULTI_RANK_GPU_ENABLE") == "1") {
    return text(api->version, " ", rank);
  }
  return text(api->version, " ", hostname, " ", variable("NCCL_HOSTID"), " ", bus_id);
}

NcclAvailability::NcclAvailability(const Texts& facts) : oldest_version(INT_MAX) {
  // Ranks with the same identity cannot be in one communicator.
  std::map<std::string, size_t> owners;
  for (size_t rank = 0; rank < facts.size() && !obstacle; ++rank) {
    const int version = std::stoi(facts[rank]);
    const std::string rest = facts[rank].substr(facts[rank].find(' ') + 1);
    oldest_version = std::min(oldest_version, version);
    if (version == 0) {
      obstacle = text("rank ", rank, " has no NCCL (", rest, ")");
    } else if (auto [owner, is_new] = owners.emplace(rest, rank); !is_new) {
      obstacle = text("ranks ", owner->second, " and ", rank, " share a GPU");
    }
  }
}

}  // namespace hvdtf
