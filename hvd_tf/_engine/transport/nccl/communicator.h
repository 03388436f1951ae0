#pragma once

#include <mutex>
#include <vector>

#include "gpu/nccl_api.h"
#include "transport/transport.h"
#include "util/fault.h"

namespace hvdtf {

// An NCCL communicator over all ranks. From NCCL 2.14 it is non-blocking, so that a lost peer
// cannot hold a thread inside NCCL and it can be aborted safely.
class Communicator {
 public:
  struct Call {
    bool is_broadcast;
    nccl::Type type;
    int op_or_root;
    const char* from;
    char* to;
    size_t count;
  };

  Communicator(const nccl::Api& api, const Fault& fault) : api_(api), fault_(fault) {}
  Communicator(const Communicator&) = delete;
  ~Communicator();

  // A collective.
  void connect(const Topology& topology, Transport& host);
  // Returns once the calls are queued on the stream, as one group.
  void run(const std::vector<Call>& calls, void* stream);
  void run(const Alltoall& alltoall, void* stream);
  // Throws if NCCL has failed. Any thread may call it.
  void check_health() { is_ready(); }
  void abort();

 private:
  // queue() passes the result of each of its calls to the function that it is given.
  template <class Queue>
  void run_group(Queue queue);
  void check(int result) const;
  bool is_ready();
  void wait_until_ready();

  const nccl::Api& api_;
  const Fault& fault_;
  std::mutex mutex_;  // NCCL allows one thread at a time on a communicator
  nccl::Comm comm_ = nullptr;
};

}  // namespace hvdtf
