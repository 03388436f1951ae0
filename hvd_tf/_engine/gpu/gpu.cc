#include "gpu/gpu.h"

#include <cstdlib>
#include <map>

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

Gpu::Gpu(const hvdtf_config& config, Pipeline& pipeline, Pending& pending)
    : cuda_path_(config.cuda_library),
      nccl_path_(config.nccl_library),
      ptx_(config.pack_kernel),
      pipeline_(pipeline),
      pending_(pending) {}

void Gpu::mark_ready(Request& request) try {
  std::unique_lock<std::mutex> lock(opening_);
  if (!driver_) driver_.emplace(cuda_path_.c_str());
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
    if (!nccl_path_.empty()) nccl_.emplace(nccl_path_.c_str()), problem.clear();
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
    direct_.emplace(*device_, *communicator_, version, ptx_);
  } else if (topology.rank == 0 && topology.size > 1) {
    announce("GPU tensors are staged through host memory, which is slower, because " + *obstacle +
             ".");
  }
  finisher_.emplace(
      *device_, pending_,
      [this, &fault] { communicator_ ? communicator_->check_health() : fault.check(); },
      [this](const std::exception& error) { pipeline_.host.raise(pipeline_.topology, error); });
}

void Gpu::run(const Requests& allreduces, const Requests& copies) {
  Device::Scope scope(*device_);
  if (!finisher_) choose_transport();
  Requests all = allreduces;
  all.insert(all.end(), copies.begin(), copies.end());
  for (const Request* request : all) device_->follow(request->ready);
  if (!allreduces.empty()) run_allreduces(allreduces);
  if (!copies.empty()) run_copies(copies);
  finisher_->add(device_->mark(device_->stream), std::move(all));
}

void Gpu::run_allreduces(const Requests& requests) {
  std::vector<Reduction> direct, others;
  for (const Reduction& reduction : plan_reductions(requests, pipeline_.topology.size)) {
    (direct_ && direct_->can_reduce(reduction.formula) ? direct : others).push_back(reduction);
  }
  if (!others.empty()) staged().allreduce(others);
  if (!direct.empty()) direct_->allreduce(std::move(direct));
}

void Gpu::run_copies(const Requests& requests) {
  std::vector<Parcel> parcels = plan_parcels(requests, pipeline_);
  // Outputs that were allocated only now may still be in use by work on the framework's stream.
  for (const Request* request : requests) {
    if (request->kind == HVDTF_ALLGATHER) device_->follow(device_->mark(request->stream));
  }
  direct_ ? direct_->spread(std::move(parcels), pipeline_.topology.rank) : staged().spread(parcels);
}

Staged& Gpu::staged() { return staged_ ? *staged_ : staged_.emplace(*device_, pipeline_); }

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
