// The table of collectives. Each row has a file of its name in collectives/.
#pragma once

#include <iterator>
#include <string>

#include "hvdtf.h"

namespace hvdtf {

enum Trait : unsigned {
  kReduces = 1,            // it takes an op, scale factors and compression
  kHasRoot = 2,            // it takes a root rank
  kRowsMayDiffer = 4,      // the ranks need not agree on dimension 0
  kAllowsJoinedRanks = 8,  // it goes ahead without the ranks that have called join()
};

// X(kind, name, traits)
#define HVDTF_COLLECTIVES(X)                                         \
  X(HVDTF_ALLREDUCE, allreduce, kReduces | kAllowsJoinedRanks)       \
  X(HVDTF_BROADCAST, broadcast, kHasRoot)                            \
  X(HVDTF_ALLGATHER, allgather, kRowsMayDiffer | kAllowsJoinedRanks) \
  X(HVDTF_ALLTOALL, alltoall, kRowsMayDiffer)                        \
  X(HVDTF_REDUCESCATTER, reducescatter, kReduces)                    \
  X(HVDTF_BARRIER, barrier, kAllowsJoinedRanks)                      \
  X(HVDTF_JOIN, join, 0)                                             \
  X(HVDTF_REDUCE_SHARES, reduce_shares, kReduces)                    \
  X(HVDTF_GATHER_SHARES, gather_shares, 0)                           \
  X(HVDTF_SHARE_MEMORY, share_memory, 0)

struct CollectiveInfo {
  hvdtf_kind kind;
  const char* name;
  unsigned traits;
};

inline constexpr CollectiveInfo kCollectives[] = {
#define X(kind, name, traits) {kind, #name, traits},
    HVDTF_COLLECTIVES(X)
#undef X
};

#define X(id, name, traits) \
  static_assert(kCollectives[id].kind == id, "the rows must be in the order of hvdtf_kind");
HVDTF_COLLECTIVES(X)
#undef X

// Send and receive are no collectives. See point_to_point/.
inline bool is_message(int kind) { return kind == HVDTF_SEND || kind == HVDTF_RECV; }

inline const char* kind_name(hvdtf_kind kind) {
  return kind == HVDTF_SEND ? "send" : kind == HVDTF_RECV ? "recv" : kCollectives[kind].name;
}

// " to rank 1", " from any rank", or nothing for a collective.
inline std::string peer_text(hvdtf_kind kind, int peer) {
  if (!is_message(kind)) return "";
  if (kind == HVDTF_RECV && peer == HVDTF_ANY_SOURCE) return " from any rank";
  return (kind == HVDTF_SEND ? " to rank " : " from rank ") + std::to_string(peer);
}

}  // namespace hvdtf
