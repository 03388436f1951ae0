#include "transport/nccl/communicator.h"

#include <pthread.h>

#include <future>

#include "util/polling.h"

namespace hvdtf {
namespace {
// How long a call into NCCL may go on after a fault, and the news of one may take to reach a peer.
constexpr Duration kGrace = 1s;
}  // namespace

// All that the set-up needs, since its thread is left behind if a peer never connects.
struct Communicator::Setup {
  int run() try {
    Device::Scope scope(driver, context);
    if (!api.is_cheap_without_blocking()) return api.ncclCommInitRank(&comm, size, id, rank);
    nccl::Config config;
    return api.ncclCommInitRankConfig(&comm, size, id, rank, &config);
  } catch (const Error&) {
    return nccl::kCudaError;
  }

  const nccl::Api api;
  const cuda::Driver driver;
  const cuda::Context context;
  const nccl::UniqueId id;
  const int size, rank;
  nccl::Comm comm = nullptr;
  std::promise<int> result{};
  std::promise<bool> is_wanted{};  // false once the Communicator has given up on the set-up
  std::promise<void> closed{};
};

Communicator::~Communicator() {
  if (nccl::Comm comm = comm_.exchange(nullptr)) api_.ncclCommDestroy(comm);
  if (!thread_.joinable()) return;
  setup_->closed.set_value();
  thread_.join();
}

void Communicator::check(int result) const {
  if (result == 0 || result == nccl::kInProgress) return;
  throw Error(HVDTF_ENDED, "NCCL error ", result, " (", api_.ncclGetErrorString(result),
              "). NCCL_DEBUG=WARN tells more, and HVD_TF_NCCL=none does without NCCL.");
}

nccl::UniqueId Communicator::make_id() const {
  nccl::UniqueId id{};
  check(api_.ncclGetUniqueId(&id));
  return id;
}

void Communicator::connect(const nccl::UniqueId& id, int size, int rank, const Device& device) {
  guard_.load(device);
  setup_.reset(new Setup{api_, device.driver, device.context, id, size, rank});
  std::future<int> result = setup_->result.get_future();
  // NCCL keeps pointers to the thread-local state of this thread, so it lasts as long as comm_.
  thread_ =
      std::thread([this, setup = setup_, is_wanted = setup_->is_wanted.get_future()]() mutable {
        pthread_setname_np(pthread_self(), "hvd_tf nccl");
        setup->result.set_value(setup->run());
        if (is_wanted.get()) stand_by();
      });
  while (result.wait_for(10ms) != std::future_status::ready) {
    if (!fault_.raised()) continue;
    setup_->is_wanted.set_value(false);
    thread_.detach();
    fault_.check();
  }
  setup_->is_wanted.set_value(true);
  check(result.get());
  comm_ = setup_->comm;
  wait_until_ready();
}

// NCCL's documents want no call to be running during an abort. But nothing else ends a blocked
// call, and PyTorch's watchdog does the same.
void Communicator::stand_by() {
  std::future<void> closed = setup_->closed.get_future();
  auto stuck_since = Clock::now();
  while (closed.wait_for(100ms) != std::future_status::ready) {
    if (!fault_.raised() || !is_in_group_) stuck_since = Clock::now();
    if (Clock::now() - stuck_since < kGrace) continue;
    guard_.trip();
    if (nccl::Comm comm = comm_.exchange(nullptr)) api_.ncclCommAbort(comm);
  }
}

template <class Queue>
void Communicator::run_group(Queue queue) {
  {
    std::lock_guard<std::mutex> lock(mutex_);
    fault_.check();
    check(api_.ncclGroupStart());
    is_in_group_ = true;
    int failure = 0;
    queue([&](int result) {
      if (result != nccl::kInProgress && !failure) failure = result;
    });
    int result = api_.ncclGroupEnd();  // a group must be closed even after a failure
    is_in_group_ = false;
    check(failure ? failure : result);
  }
  wait_until_ready();
}

void Communicator::run(const std::vector<Call>& calls, void* stream) {
  run_group([&](auto note) {
    for (const auto& [kind, type, op_or_root, from, to, count] : calls) {
      if (kind == Call::kAllgather) {
        note(api_.ncclAllGather(from, to, count, type, comm_, stream));
        continue;
      }
      auto function = kind == Call::kAllreduce   ? api_.ncclAllReduce
                      : kind == Call::kBroadcast ? api_.ncclBroadcast
                                                 : api_.ncclReduceScatter;
      note(function(from, to, count, type, op_or_root, comm_, stream));
    }
  });
}

void Communicator::run(const Alltoall* alltoalls, size_t count, void* stream) {
  std::vector<std::pair<int, Alltoall::Block>> transfers;
  for (size_t i = 0; i < count; ++i) {
    int peer = 0;
    for (const Alltoall::Block& block : alltoalls[i].blocks) {
      // NCCL cannot discard what arrives.
      if (!block.to && block.received > 0)
        throw Error(HVDTF_ENDED, "out of memory for the output of alltoall");
      if (block.sent || block.received) transfers.push_back({peer, block});
      ++peer;
    }
  }
  if (transfers.empty()) return;  // an empty group can crash NCCL 2.23 to 2.25
  run_group([&](auto note) {
    for (const auto& [peer, block] : transfers) {
      const auto& [from, sent, to, received] = block;
      if (sent) note(api_.ncclSend(from, sent, nccl::kU8, peer, comm_, stream));
      if (received) note(api_.ncclRecv(to, received, nccl::kU8, peer, comm_, stream));
    }
  });
}

bool Communicator::is_ready() try {
  fault_.check();
  std::lock_guard<std::mutex> lock(mutex_);
  int state = 0;
  if (nccl::Comm comm = comm_) check(api_.ncclCommGetAsyncError(comm, &state));
  check(state);
  return state == 0;
} catch (const Error&) {
  guard_.trip();
  throw;
}

void Communicator::wait_until_ready() {
  poll_until([&] { return is_ready(); });
}

// An aborted kernel stops waiting, and may send its peers what it never received. So they get time
// to trip their own guards first.
void Communicator::abort() {
  if (guard_.trip() && comm_) std::this_thread::sleep_for(kGrace);
  std::lock_guard<std::mutex> lock(mutex_);
  if (nccl::Comm comm = comm_.exchange(nullptr)) api_.ncclCommAbort(comm);
}

}  // namespace hvdtf
