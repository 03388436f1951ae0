#include "gpu/gpu.h"

#include <cstdlib>
#include <map>
#include <utility>

namespace hvdtf {
namespace {

// What each rank tells the others before a transport is chosen.
enum Fact { kNcclVersion, kNcclProblem, kGpuIdentity };

std::string variable(const char* name) { return std::getenv(name) ? std::getenv(name) : ""; }

// Ranks with the same identity cannot be in one NCCL communicator.
std::string identity(const Topology& topology, const std::string& bus_id, int nccl_version) {
  if (nccl_version >= nccl::kWithSharedGpus && variable("NCCL_MULTI_RANK_GPU_ENABLE") == "1") {
    return text(topology.rank);
  }
  return text(topology.hostnames[topology.rank], " ", variable("NCCL_HOSTID"), " ", bus_id);
}

std::optional<std::string> obstacle_to_nccl(const std::vector<Texts>& facts) {
  std::map<std::string, size_t> owners;
  for (size_t rank = 0; rank < facts.size(); ++rank) {
    const std::string& problem = facts[rank][kNcclProblem];
    if (!problem.empty()) return text("rank ", rank, " has no NCCL (", problem, ")");
    auto [owner, is_new] = owners.emplace(facts[rank][kGpuIdentity], rank);
    if (!is_new) return text("ranks ", owner->second, " and ", rank, " share a GPU");
  }
  return std::nullopt;
}

}  // namespace

Gpu::Gpu(const Libraries& libraries, Pipeline& pipeline, Pending& pending)
    : libraries_(libraries), pipeline_(pipeline), pending_(pending) {}

void Gpu::mark_ready(Request& request) try {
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

void Gpu::choose_transport() {
  const Topology& topology = pipeline_.topology;
  std::string problem = "HVD_TF_NCCL is none";
  try {
    if (!libraries_.nccl.empty()) nccl_.emplace(libraries_.nccl.c_str()), problem.clear();
  } catch (const Error& error) {
    problem = error.what();
  }
  int version = nccl_ ? nccl_->version : 0;
  std::string mine = pack({text(version), problem, identity(topology, device_->bus_id(), version)});
  std::vector<Texts> facts;
  for (const std::string& packed : gather_texts(pipeline_, mine)) {
    facts.push_back(unpack(packed));
    version = std::min(version, std::stoi(facts.back()[kNcclVersion]));
  }

  const Fault& fault = pipeline_.host.board().fault;
  if (auto obstacle = obstacle_to_nccl(facts); !obstacle) {
    communicator_.emplace(*nccl_, fault).connect(pipeline_);
    direct_.emplace(*device_, *communicator_, version, libraries_.ptx);
    connected_ = &*communicator_;
  } else if (topology.rank == 0 && topology.size > 1) {
    announce("GPU tensors are staged through host memory, which is slower, because " + *obstacle +
             ".");
  }
}

void Gpu::run(const Batch& batch) {
  if (pipeline_.is_absent(pipeline_.topology.rank)) {
    Staged nothing(nullptr, pipeline_);
    return move(batch, nullptr, [&]() -> Staged& { return nothing; });
  }
  Device::Scope scope(*device_);
  // A joined rank may have no device open. And the kernels of two communicators can deadlock
  // unless all ranks launch them in one order, which only holds within a process set.
  const bool may_use_nccl = pipeline_.absent.empty() && pipeline_.topology.set_id == 0;
  if (may_use_nccl && !std::exchange(has_chosen_, true)) choose_transport();
  if (!finisher_) {
    finisher_.emplace(
        *device_, pending_,
        [this] {
          Communicator* communicator = connected_;
          communicator ? communicator->check_health() : pipeline_.host.board().fault.check();
        },
        [this](const std::exception& error) { pipeline_.host.raise(pipeline_.topology, error); });
  }
  for (const Request* request : batch.all) device_->follow(request->ready);
  move(batch, may_use_nccl && direct_ ? &*direct_ : nullptr, [&]() -> Staged& { return staged(); });
  finisher_->add(device_->mark(device_->stream), batch.all);
}

void Gpu::move(const Batch& batch, Direct* direct, const std::function<Staged&()>& staged) {
  const Topology& topology = pipeline_.topology;
  std::vector<Reduction> over_nccl, others;
  for (const Requests* requests : {&batch.allreduces, &batch.scatters}) {
    for (const Reduction& reduction : plan_reductions(*requests, topology)) {
      (direct && direct->can_reduce(reduction.formula) ? over_nccl : others).push_back(reduction);
    }
  }
  for (const Request* request : batch.scatters) follow_allocation(*request);
  if (!others.empty()) staged().allreduce(others);
  if (!over_nccl.empty()) direct->allreduce(std::move(over_nccl));
  for (const Reduction& each : plan_reductions(batch.adasums, topology)) staged().adasum(each);

  if (!batch.copies.empty()) {
    std::vector<Parcel> parcels = plan_parcels(batch.copies, pipeline_);
    for (const Request* request : batch.copies) follow_allocation(*request);
    direct ? direct->spread(std::move(parcels), topology.rank) : staged().spread(parcels);
  }
  for (Request* request : batch.swaps) {
    Swap swap = plan_swap(*request, pipeline_);
    follow_allocation(*request);
    direct && direct->can_swap() ? communicator_->run(swap, device_->stream) : staged().swap(swap);
  }
}

void Gpu::follow_allocation(const Request& request) {
  if (request.kind != HVDTF_BROADCAST && request.allocate)
    device_->follow(device_->mark(request.stream));
}

Staged& Gpu::staged() { return staged_ ? *staged_ : staged_.emplace(&*device_, pipeline_); }

void Gpu::shut_down() try {
  if (!finisher_ && !communicator_) return;
  finisher_.reset();
  Device::Scope scope(*device_);
  if (pipeline_.host.board().fault.raised()) {
    if (communicator_) communicator_->abort();
    // The framework frees the tensors as soon as their requests fail.
    auto deadline = Clock::now() + 2s;
    device_->await(device_->mark(device_->stream), [&] {
      if (Clock::now() > deadline) throw Error(HVDTF_ENDED, "the GPU does not stop");
    });
  }
  direct_.reset();
  staged_.reset();
  communicator_.reset();
} catch (const Error& error) {
  pipeline_.host.raise(pipeline_.topology, error);
}

}  // namespace hvdtf
