#include "transport/nccl/availability.h"

#include <link.h>

#include <cstdlib>
#include <map>
#include <string_view>

namespace hvdtf {
namespace {

std::string variable(const char* name) { return std::getenv(name) ? std::getenv(name) : ""; }

// The major version of the CUDA that built the library which holds this function, or 0. No call
// tells, but NCCL embeds a text such as "NCCL version 2.10.3+cuda10.2" for that purpose.
int built_with_cuda(const void* function) {
  Dl_info library;
  if (!dladdr(function, &library)) return 0;
  const char* base = static_cast<const char*>(library.dli_fbase);
  auto header = reinterpret_cast<const ElfW(Ehdr)*>(base);
  auto segments = reinterpret_cast<const ElfW(Phdr)*>(base + header->e_phoff);
  for (auto* segment = segments; segment < segments + header->e_phnum; ++segment) {
    if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_R)) continue;
    const std::string_view bytes(base + segment->p_vaddr, segment->p_filesz),
        start = "NCCL version 2";
    for (size_t at = bytes.find(start); at != bytes.npos; at = bytes.find(start, at + 1)) {
      const std::string_view line = bytes.substr(at, bytes.find('\0', at) - at);
      if (size_t cuda = line.find("+cuda"); cuda != line.npos) return std::atoi(&line[cuda] + 5);
    }
  }
  return 0;
}

}  // namespace

NcclLibrary::NcclLibrary(const std::string& path) : problem("HVD_TF_NCCL is none") {
  try {
    if (!path.empty()) api.emplace(path.c_str());
  } catch (const Error& error) {
    problem = error.what();
  }
}

bool NcclLibrary::has_bfloat16() const {
  return api->may_have_bfloat16() &&
         built_with_cuda(reinterpret_cast<void*>(api->ncclGetVersion)) >= 11;
}

// The version, then the GPU's identity. Without NCCL: 0, then the problem.
std::string NcclLibrary::facts(int rank, const std::string& hostname,
                               const std::string& bus_id) const {
  if (!api) return "0 " + problem;
  if (api->can_share_gpus() && variable("NCCL_MULTI_RANK_GPU_ENABLE") == "1") {
    return text(api->version, " ", rank);
  }
  return text(api->version, " ", hostname, " ", variable("NCCL_HOSTID"), " ", bus_id);
}

NcclAvailability::NcclAvailability(const Texts& facts, const std::vector<int>& job_ranks) {
  auto name = [&](size_t rank) -> size_t { return job_ranks.empty() ? rank : job_ranks[rank]; };
  // Ranks with the same identity cannot be in one communicator.
  std::map<std::string, size_t> owners;
  for (size_t rank = 0; rank < facts.size() && !obstacle; ++rank) {
    const int version = std::stoi(facts[rank]);
    const std::string rest = facts[rank].substr(facts[rank].find(' ') + 1);
    if (version == 0) {
      obstacle = text("rank ", name(rank), " has no NCCL (", rest, ")");
    } else if (const int first = std::stoi(facts[0]); version != first) {
      // NCCL refuses that from 2.23, and before then its protocols could differ unnoticed.
      obstacle = text("rank ", name(0), " has NCCL ", first, " but rank ", name(rank), " has NCCL ",
                      version);
    } else if (auto [owner, is_new] = owners.emplace(rest, rank); !is_new) {
      obstacle = text("ranks ", name(owner->second), " and ", name(rank), " share a GPU");
    }
  }
}

void announce_staging(const std::string& what, const std::string& obstacle) {
  announce(text("GPU ", what, " are staged through host memory, which is slower, because ",
                obstacle, "."));
}

}  // namespace hvdtf
