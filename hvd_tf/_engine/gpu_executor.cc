#include "gpu_executor.h"

#include "collectives/collective.h"
#include "transport/metadata.h"

namespace hvdtf {
namespace {

// With one batch running and one queued behind it, the device has no gap to fill.
constexpr size_t kEnoughBatches = 2;
// A launch waits for its last tensor to be computed, and the last launch of a step overlaps with
// nothing. So it gathers half as many bytes as the stream has yet to finish, within these bounds.
constexpr size_t kLeastGatheredBytes = 8 << 20, kMostGatheredBytes = 128 << 20;

}  // namespace

void GpuExecutor::connect_nccl() {
  const int rank = topology_.rank;
  const std::string mine =
      library_.emplace(libraries_.nccl).facts(rank, topology_.hostnames[rank], device_->bus_id());
  const NcclAvailability found(gather_texts(host_, topology_.size, mine), topology_.job_ranks);
  if (!found.obstacle) {
    const auto answers = gather_numbers(host_, topology_.size, {library_->has_bfloat16()});
    const bool has_bfloat16 = *std::min_element(answers.begin(), answers.end());
    communicator_.emplace(*library_->api, segment_.fault(), *libraries_.guard);
    nccl::UniqueId id = rank == 0 ? communicator_->make_id() : nccl::UniqueId{};
    host_.broadcast({{0, id.bytes, id.bytes, sizeof id.bytes}});
    communicator_->connect(id, topology_.size, rank, *device_);
    nccl_.emplace(*device_, *communicator_, *staged_, topology_, has_bfloat16, libraries_.ptx);
    connected_ = &*communicator_;
  } else if (rank == 0 && topology_.size > 1) {
    announce_staging(
        topology_.set_id ? text("tensors of process set ", topology_.set_id) : "tensors",
        *found.obstacle);
  }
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
  const bool has_joined = joined.contains(topology_.rank);
  // A rank that joined before the set connected may have no device open.
  if (has_joined && !nccl_) {
    StagedTransport follower(nullptr, topology_, host_, segment_.fault());
    return run_collectives({topology_, joined, follower, host_, leave_unfinished}, requests);
  }
  Device::Scope scope(*device_);
  if (!staged_) staged_.emplace(&*device_, topology_, host_, segment_.fault());
  const bool connects = !library_ && joined.ranks.empty();
  std::optional<LaunchOrder::Turn> turn;
  if (nccl_ || connects)
    turn.emplace(*libraries_.order, topology_, host_, segment_.fault(), *device_);
  if (connects) connect_nccl();
  if (!completion_) start_completion_thread();
  const Requests own = has_joined ? Requests() : requests;
  for (Request* request : own) {
    device_->follow(request->ready);
    request->ready.reset();
  }
  // An output that is allocated only now may still be in use by work on the framework's stream.
  auto on_allocation = [&](const Request& request) {
    device_->follow(device_->mark(request.stream));
  };
  Transport& transport = nccl_ ? static_cast<Transport&>(*nccl_) : *staged_;
  run_collectives({topology_, joined, transport, host_, leave_unfinished, on_allocation}, requests);
  auto ends_early = [&](const Request* request) {
    return libraries_.may_finish_early && (request->ends_on_stream || request->finished);
  };
  if (nccl_ && std::any_of(own.begin(), own.end(), ends_early)) libraries_.guard->launch(*device_);
  const Device::Event finished = device_->mark(device_->stream);
  if (turn) turn->end_with(finished);
  Requests early, unfinished;
  size_t bytes = 0;
  for (Request* request : own) {
    (ends_early(request) ? early : unfinished).push_back(request);
    bytes += request->bytes();
  }
  // First, so that a failure trips the guard however soon the callers go on.
  completion_->add({finished, std::move(unfinished), bytes,
                    early.empty() ? nullptr : pending_.keep_visible(*early[0])});
  for (Request* request : early) {
    request->finished ? device_->record(request->finished)
                      : device_->follow(finished, request->stream);
    pending_.finish(*request);
  }
}

bool GpuExecutor::is_worth_waiting() {
  if (completion_->unfinished() < kEnoughBatches || segment_.fault().raised()) return false;
  bool can_all_wait = true;
  size_t gathered = 0;
  pending_.for_each([&](const Request& request) {
    // One that is on the stream already gains nothing if we stop.
    if (request.on_gpu && !request.ready) return;
    can_all_wait &= !request.holds_a_thread();
    gathered += request.bytes();
  });
  const size_t backlog = completion_->unfinished_bytes();
  return can_all_wait &&
         gathered < std::clamp(backlog / 2, kLeastGatheredBytes, kMostGatheredBytes);
}

void GpuExecutor::let_requests_gather() {
  if (!nccl_) return;
  for (const auto start = Clock::now(); is_worth_waiting();)
    std::this_thread::sleep_for(std::min<Duration>(poll_interval(start), 200us));
}

void GpuExecutor::shut_down() try {
  if (!staged_) return;
  completion_.reset();
  libraries_.order->retire(*device_);
  Device::Scope scope(*device_);
  if (segment_.fault().raised()) {
    if (communicator_) communicator_->abort();
    device_->drain();
  }
  nccl_.reset();
  staged_.reset();
  communicator_.reset();
} catch (const Error& error) {
  segment_.raise(topology_, error);
}

}  // namespace hvdtf
