#include "gpu_executor.h"

#include "collectives/collective.h"
#include "transport/metadata.h"

namespace hvdtf {

void GpuExecutor::mark_ready(Request& request) try {
  std::unique_lock<std::mutex> lock(opening_);
  if (!driver_) driver_.emplace(libraries_.cuda.c_str());
  cuda::Context context = nullptr;
  driver_->check(driver_->cuStreamGetCtx(request.stream, &context), "inspecting the stream");
  if (!device_) device_.emplace(*driver_, context);
  lock.unlock();
  if (context != device_->context) {
    throw Error(HVDTF_INVALID, "this rank has already used another GPU, and a rank has only one");
  }
  Device::Scope scope(*device_);
  request.ready = device_->mark(request.stream);
} catch (const Error& error) {
  throw Error(HVDTF_INVALID, "cannot run on this GPU: ", error.what(),
              ". Pin one CUDA GPU with hvd.session_config(), or place the op on the CPU.");
}

void GpuExecutor::connect_nccl() {
  const int rank = topology_.rank;
  const std::string mine =
      library_.emplace(libraries_.nccl).facts(rank, topology_.hostnames[rank], device_->bus_id());
  const NcclAvailability found(gather_texts(host_, topology_.size, mine));
  if (!found.obstacle) {
    communicator_.emplace(*library_->api, segment_.fault()).connect(topology_, host_);
    nccl_.emplace(*device_, *communicator_, *staged_, rank, found.oldest_version, libraries_.ptx);
    connected_ = &*communicator_;
  } else if (rank == 0 && topology_.size > 1) {
    announce("GPU tensors are staged through host memory, which is slower, because " +
             *found.obstacle + ".");
  }
}

Transport& GpuExecutor::choose_transport(const JoinedRanks& joined) {
  if (!staged_) staged_.emplace(&*device_, topology_, host_, segment_.fault());
  // A joined rank may have no device open. And the kernels of two communicators can deadlock
  // unless all ranks launch them in one order, which only holds within a process set.
  if (!joined.ranks.empty() || topology_.set_id != 0) return *staged_;
  if (!library_) connect_nccl();
  return nccl_ ? static_cast<Transport&>(*nccl_) : *staged_;
}

void GpuExecutor::start_completion_thread() {
  completion_.emplace(
      *device_, pending_,
      [this] {
        Communicator* communicator = connected_;
        communicator ? communicator->check_health() : segment_.fault().check();
      },
      [this](const std::exception& error) { segment_.raise(topology_, error); });
}

void GpuExecutor::run(const Requests& requests, const JoinedRanks& joined) {
  auto leave_unfinished = [](Request&) {};
  if (joined.contains(topology_.rank)) {
    StagedTransport follower(nullptr, topology_, host_, segment_.fault());
    return run_collectives({topology_, joined, follower, host_, leave_unfinished}, requests);
  }
  Device::Scope scope(*device_);
  Transport& transport = choose_transport(joined);
  if (!completion_) start_completion_thread();
  for (const Request* request : requests) device_->follow(request->ready);
  // An output that is allocated only now may still be in use by work on the framework's stream.
  auto on_allocation = [&](const Request& request) {
    device_->follow(device_->mark(request.stream));
  };
  run_collectives({topology_, joined, transport, host_, leave_unfinished, on_allocation}, requests);
  completion_->add(device_->mark(device_->stream), requests);
}

void GpuExecutor::shut_down() try {
  if (!staged_) return;
  completion_.reset();
  Device::Scope scope(*device_);
  if (segment_.fault().raised()) {
    if (communicator_) communicator_->abort();
    // The framework frees the tensors as soon as their requests fail.
    auto deadline = Clock::now() + 2s;
    device_->await(device_->mark(device_->stream), [&] {
      if (Clock::now() > deadline) throw Error(HVDTF_ENDED, "the GPU does not stop");
    });
  }
  nccl_.reset();
  staged_.reset();
  communicator_.reset();
} catch (const Error& error) {
  segment_.raise(topology_, error);
}

}  // namespace hvdtf
