#include "transport/nccl/communicator.h"

#include <utility>

#include "util/polling.h"

namespace hvdtf {

Communicator::~Communicator() {
  if (comm_) api_.ncclCommDestroy(comm_);
}

void Communicator::check(int result) const {
  if (result == 0 || result == nccl::kInProgress) return;
  throw Error(HVDTF_ENDED, "NCCL error ", result, " (", api_.ncclGetErrorString(result),
              "). NCCL_DEBUG=WARN tells more, and HVD_TF_NCCL=none does without NCCL.");
}

void Communicator::connect(const Topology& topology, Transport& host) {
  nccl::UniqueId id{};
  if (topology.rank == 0) check(api_.ncclGetUniqueId(&id));
  host.broadcast({{0, id.bytes, id.bytes, sizeof id.bytes}});
  if (std::lock_guard<std::mutex> lock(mutex_); api_.ncclCommInitRankConfig) {
    nccl::Config config;
    check(api_.ncclCommInitRankConfig(&comm_, topology.size, id, topology.rank, &config));
  } else {
    check(api_.ncclCommInitRank(&comm_, topology.size, id, topology.rank));
  }
  wait_until_ready();
}

template <class Queue>
void Communicator::run_group(Queue queue) {
  {
    std::lock_guard<std::mutex> lock(mutex_);
    check(api_.ncclGroupStart());
    int failure = 0;
    queue([&](int result) {
      if (result != nccl::kInProgress && !failure) failure = result;
    });
    int result = api_.ncclGroupEnd();  // a group must be closed even after a failure
    check(failure ? failure : result);
  }
  wait_until_ready();
}

void Communicator::run(const std::vector<Call>& calls, void* stream) {
  run_group([&](auto note) {
    for (const Call& call : calls) {
      auto function = call.is_broadcast ? api_.ncclBroadcast : api_.ncclAllReduce;
      note(function(call.from, call.to, call.count, call.type, call.op_or_root, comm_, stream));
    }
  });
}

void Communicator::run(const Alltoall& alltoall, void* stream) {
  for (const Alltoall::Block& block : alltoall.blocks) {
    // NCCL cannot discard what arrives.
    if (!block.to && block.received > 0)
      throw Error(HVDTF_ENDED, "out of memory for the output of alltoall");
  }
  run_group([&](auto note) {
    int peer = 0;
    for (const auto& [from, sent, to, received] : alltoall.blocks) {
      if (sent) note(api_.ncclSend(from, sent, nccl::kU8, peer, comm_, stream));
      if (received) note(api_.ncclRecv(to, received, nccl::kU8, peer, comm_, stream));
      ++peer;
    }
  });
}

bool Communicator::is_ready() {
  fault_.check();
  std::lock_guard<std::mutex> lock(mutex_);
  int state = 0;
  if (comm_) check(api_.ncclCommGetAsyncError(comm_, &state));
  check(state);
  return state == 0;
}

void Communicator::wait_until_ready() {
  poll_until([&] { return is_ready(); });
}

void Communicator::abort() {
  std::lock_guard<std::mutex> lock(mutex_);
  if (comm_) api_.ncclCommAbort(std::exchange(comm_, nullptr));
}

}  // namespace hvdtf
