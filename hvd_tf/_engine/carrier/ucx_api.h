// The calls that we make to UCX, from version 1.11 on. They are declared here so that building
// needs no UCX header; tests/ucx_declarations.cc compares them with ucp.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "util/shared_library.h"

namespace hvdtf::ucx {

using Status = int8_t;  // also returned in place of a request's address, when it is negative
using Tag = uint64_t;
constexpr Status kInProgress = 1;
constexpr Status kLastError = -100;
constexpr unsigned kMajor = 1, kMinor = 11;

// UCX reads only the fields that a structure's mask names, so those after them are left out.
struct ContextParams {
  uint64_t mask = 1;      // features
  uint64_t features = 1;  // tag matching
};
struct WorkerParams {
  uint64_t mask = 1;    // thread_mode
  int thread_mode = 1;  // serialized
};
struct EndpointParams {
  uint64_t mask = 1 | 2 | 4;  // address, error_mode and on_error
  const void* address = nullptr;
  int error_mode = 1;  // a peer's death fails its requests, and not this process
  void (*on_error)(void*, void*, Status) = nullptr;
  void* argument = nullptr;
};
struct RequestParams {
  static constexpr uint32_t kHasFlags = 16, kForceClose = 1;

  uint32_t mask = 0;
  uint32_t flags = 0;
};
struct MessageInfo {
  Tag tag;
  size_t bytes;
};

// X(name, result, parameters)
#define HVDTF_UCX_CALLS(X)                                                                   \
  X(ucp_init_version, Status, unsigned, unsigned, const ContextParams*, const void*, void**) \
  X(ucp_cleanup, void, void*)                                                                \
  X(ucp_worker_create, Status, void*, const WorkerParams*, void**)                           \
  X(ucp_worker_destroy, void, void*)                                                         \
  X(ucp_worker_get_address, Status, void*, void**, size_t*)                                  \
  X(ucp_worker_release_address, void, void*, void*)                                          \
  X(ucp_worker_progress, unsigned, void*)                                                    \
  X(ucp_ep_create, Status, void*, const EndpointParams*, void**)                             \
  X(ucp_ep_close_nbx, void*, void*, const RequestParams*)                                    \
  X(ucp_tag_send_nbx, void*, void*, const void*, size_t, Tag, const RequestParams*)          \
  X(ucp_tag_recv_nbx, void*, void*, void*, size_t, Tag, Tag, const RequestParams*)           \
  X(ucp_tag_probe_nb, void*, void*, Tag, Tag, int, MessageInfo*)                             \
  X(ucp_request_check_status, Status, void*)                                                 \
  X(ucp_request_cancel, void, void*, void*)                                                  \
  X(ucp_request_free, void, void*)                                                           \
  X(ucs_status_string, const char*, Status)

struct Api {
  explicit Api(const char* path) {
    SharedLibrary library(path);
#define X(name, ...) library.bind(#name, name);
    HVDTF_UCX_CALLS(X)
#undef X
  }

  void check(Status status, const char* doing) const {
    if (status < 0) throw Error(HVDTF_ENDED, "UCX failed ", doing, ": ", ucs_status_string(status));
  }

#define X(name, result, ...) result (*name)(__VA_ARGS__);
  HVDTF_UCX_CALLS(X)
#undef X
};

}  // namespace hvdtf::ucx
