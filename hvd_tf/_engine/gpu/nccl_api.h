// The calls that we make to NCCL, and all that differs between its versions.
// tests/gpu/declarations.cc compares the calls with nccl.h.
#pragma once

#include <cstddef>

#include "util/shared_library.h"

namespace hvdtf::nccl {

using Comm = void*;

// Version codes. NCCL changed their scale at 2.9, but they still grow.
constexpr int kWithAbort = 2400;
constexpr int kWithSend = 2700;
constexpr int kWithSeveralSends = 2800;
constexpr int kWithBfloat16 = 21000;
constexpr int kWithNonBlocking = 21400;
constexpr int kWithThreadPerGroup = 22300;  // on a non-blocking communicator
constexpr int kWithSharedGpus = 23000;

constexpr int kCudaError = 1;
constexpr int kInProgress = 7;
enum Op { kSum, kProd, kMax, kMin };
enum Type { kI8, kU8, kI32, kU32, kI64, kU64, kF16, kF32, kF64, kBf16 };

struct UniqueId {
  char bytes[128];
};

// ncclConfig_t as of 2.14. Later versions copy `size` bytes of it over their defaults.
struct Config {
  size_t size = offsetof(Config, blocking) + sizeof(int);
  unsigned magic = 0xcafebeef;
  unsigned version = kWithNonBlocking;
  int blocking = 0;
};

// X(name, first version, result, parameters)
#define HVDTF_NCCL_CALLS(X)                                                            \
  X(ncclGetVersion, 0, int, int*)                                                      \
  X(ncclGetErrorString, 0, const char*, int)                                           \
  X(ncclGetUniqueId, 0, int, UniqueId*)                                                \
  X(ncclCommInitRank, 0, int, Comm*, int, UniqueId, int)                               \
  X(ncclCommInitRankConfig, kWithNonBlocking, int, Comm*, int, UniqueId, int, Config*) \
  X(ncclCommDestroy, 0, int, Comm)                                                     \
  X(ncclCommAbort, kWithAbort, int, Comm)                                              \
  X(ncclCommGetAsyncError, kWithAbort, int, Comm, int*)                                \
  X(ncclGroupStart, 0, int, void)                                                      \
  X(ncclGroupEnd, 0, int, void)                                                        \
  X(ncclSend, kWithSend, int, const void*, size_t, int, int, Comm, void*)              \
  X(ncclRecv, kWithSend, int, void*, size_t, int, int, Comm, void*)                    \
  X(ncclAllGather, 0, int, const void*, void*, size_t, int, Comm, void*)               \
  X(ncclReduceScatter, 0, int, const void*, void*, size_t, int, int, Comm, void*)      \
  X(ncclAllReduce, 0, int, const void*, void*, size_t, int, int, Comm, void*)          \
  X(ncclBroadcast, 0, int, const void*, void*, size_t, int, int, Comm, void*)

struct Api {
  explicit Api(const char* path) {
    SharedLibrary library(path);
    library.bind("ncclGetVersion", ncclGetVersion);
    ncclGetVersion(&version);
    if (version < kWithAbort) throw Error(HVDTF_INVALID, "NCCL ", version, " is older than 2.4");
#define X(name, since, result, ...) \
  if (version >= since) library.bind(#name, name);
    HVDTF_NCCL_CALLS(X)
#undef X
  }

  bool can_send() const { return version >= kWithSend; }
  // To one peer, in one group.
  bool can_send_several() const { return version >= kWithSeveralSends; }
  // It also depends on the CUDA that built the library.
  bool may_have_bfloat16() const { return version >= kWithBfloat16; }
  bool can_share_gpus() const { return version >= kWithSharedGpus; }
  bool is_cheap_without_blocking() const {
    return version >= kWithNonBlocking && version < kWithThreadPerGroup;
  }

  int version = 0;
#define X(name, since, result, ...) result (*name)(__VA_ARGS__) = nullptr;
  HVDTF_NCCL_CALLS(X)
#undef X
};

}  // namespace hvdtf::nccl
