#pragma once

#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "gpu/device.h"
#include "gpu/guard.h"
#include "gpu/nccl_api.h"
#include "transport/transport.h"
#include "util/fault.h"

namespace hvdtf {

// An NCCL communicator over a process set or a pair of ranks, which a fault can always abort.
//
// It is non-blocking where that is free: from NCCL 2.14 to 2.22. Later versions would start a
// thread for every group. Otherwise a lost peer can hold a caller inside NCCL, so a thread of our
// own makes the communicator, and then stands by to abort a call that outlasts a fault.
class Communicator {
 public:
  struct Call {
    enum Kind { kAllreduce, kBroadcast, kAllgather, kReducescatter } kind;
    nccl::Type type;
    int op_or_root;
    const char* from;
    char* to;
    size_t count;  // of one rank's part, in an allgather or a reducescatter
  };

  Communicator(const nccl::Api& api, const Fault& fault, Guard& guard)
      : api_(api), fault_(fault), guard_(guard) {}
  Communicator(const Communicator&) = delete;
  ~Communicator();

  // One rank makes the id, and passes it to the others.
  nccl::UniqueId make_id() const;
  // Returns once every rank has called it.
  void connect(const nccl::UniqueId& id, int size, int rank, const Device& device);
  bool is_connected() const { return setup_ != nullptr; }
  // Returns once the calls are queued on the stream, as one group.
  void run(const std::vector<Call>& calls, void* stream);
  void run(const Alltoall* alltoalls, size_t count, void* stream);
  // Throws if NCCL has failed. Any thread may call it.
  void check_health() { is_ready(); }
  void abort();
  bool can_send() const { return api_.can_send(); }
  bool can_send_several() const { return api_.can_send_several(); }

 private:
  struct Setup;

  // queue() passes the result of each of its calls to the function that it is given.
  template <class Queue>
  void run_group(Queue queue);
  void check(int result) const;
  bool is_ready();
  void wait_until_ready();
  void stand_by();

  const nccl::Api& api_;
  const Fault& fault_;
  Guard& guard_;
  std::mutex mutex_;  // NCCL allows one thread at a time on a communicator
  // Whoever exchanges it for null ends the communicator.
  std::atomic<nccl::Comm> comm_{nullptr};
  std::atomic<bool> is_in_group_{false};  // a hint for stand_by(), which orders nothing
  std::shared_ptr<Setup> setup_;
  std::thread thread_;
};

}  // namespace hvdtf
