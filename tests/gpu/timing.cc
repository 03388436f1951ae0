// The timed loops of scripts/gpu-check, in C++ so that Python's overhead counts for no contender.
// Each function queues or runs one round, and the caller times many.

#include <atomic>

#include "gpu/nccl_api.h"
#include "gpu/packer.h"

using namespace hvdtf;

namespace {

struct Rig {
  cuda::Driver driver;
  nccl::Api nccl;
  std::unique_ptr<Device> device{};
  std::unique_ptr<Packer> packer{};
  nccl::Comm comm = nullptr;
  void* stream = nullptr;
  std::vector<Packer::Move> tensors{};  // counted in bytes
}* rig;

void wait_for_stream() {
  Device::Event end = rig->device->mark(rig->device->stream);
  while (!rig->device->has_passed(end)) sched_yield();
}

void check_nccl(int result) {
  if (result != 0) throw Error(HVDTF_ENDED, rig->nccl.ncclGetErrorString(result));
}

}  // namespace

extern "C" {

void open_rig(const char* cuda, const char* nccl, const char* ptx, void* stream,
              nccl::UniqueId* id) {
  rig = new Rig{cuda::Driver(cuda), nccl::Api(nccl)};
  cuda::Context context;
  rig->driver.check(rig->driver.cuStreamGetCtx(rig->stream = stream, &context), "opening");
  rig->device = std::make_unique<Device>(rig->driver, context);
  rig->packer = std::make_unique<Packer>(*rig->device, ptx);
  if (id) check_nccl(rig->nccl.ncclGetUniqueId(id));
}

void connect_rig(nccl::UniqueId* id, int size, int rank) {
  check_nccl(rig->nccl.ncclCommInitRank(&rig->comm, size, *id, rank));
}

void add_tensor(const char* from, char* to, size_t bytes) {
  rig->tensors.push_back({{}, from, to, bytes});
}

void run_packing(int rounds) {
  while (rounds--) rig->packer->run(rig->tensors);
  wait_for_stream();
}

// The tensors lie side by side, so one copy moves the same bytes.
void run_copy(int rounds) {
  const Packer::Move &first = rig->tensors.front(), &last = rig->tensors.back();
  size_t bytes = last.from + last.count - first.from;
  while (rounds--) {
    rig->driver.check(rig->driver.cuMemcpyAsync(first.to, first.from, bytes, rig->device->stream),
                      "copying");
  }
  wait_for_stream();
}

void run_bare_nccl(int rounds) {
  while (rounds--) {
    for (const Packer::Move& tensor : rig->tensors) {
      check_nccl(rig->nccl.ncclAllReduce(tensor.from, tensor.to, tensor.count / 4, nccl::kF32,
                                         nccl::kSum, rig->comm, rig->device->stream));
    }
    wait_for_stream();
  }
}

// One request for each tensor, as DistributedOptimizer makes them.
void run_engine(int rounds) {
  static std::atomic<size_t> unfinished;
  hvdtf_request request{};
  request.origin = "";
  request.reduction = HVDTF_SUM;
  request.wire = -1;
  request.prescale = request.postscale = request.on_gpu = request.tensor_count = 1;
  request.stream = rig->stream;
  request.done = [](void*, int status, const char* message) {
    if (status != HVDTF_OK) throw Error(HVDTF_ENDED, message);
    --unfinished;
  };
  const int float32 = hvdtf_dtype("float32");
  while (rounds--) {
    unfinished = rig->tensors.size();
    for (const Packer::Move& each : rig->tensors) {
      int64_t count = each.count / 4;
      hvdtf_tensor tensor{float32, 1, &count, each.count, each.from, each.to};
      std::string key = std::to_string(&each - rig->tensors.data());
      request.key = key.data();
      request.key_bytes = key.size();
      request.tensors = &tensor;
      hvdtf_submit(&request);
    }
    while (unfinished) sched_yield();
  }
}
}
