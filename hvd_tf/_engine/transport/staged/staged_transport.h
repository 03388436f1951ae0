#pragma once

#include "gpu/device.h"
#include "transport/chunker.h"
#include "util/fault.h"

namespace hvdtf {

// Moves device memory through pinned memory and a transport for the host. While the host works on
// one chunk, the device copies the one before it out and the one after it in.
class StagedTransport : public Transport {
 public:
  static constexpr size_t kChunkBytes = 4 << 20;

  // Without a device, it only follows the other ranks' calls, for a rank that has joined.
  StagedTransport(Device* device, const Topology& topology, Transport& host, const Fault& fault)
      : device_(device), topology_(topology), host_(host), fault_(fault) {}
  StagedTransport(const StagedTransport&) = delete;
  ~StagedTransport() override;

  void allreduce(const Reductions&, const JoinedRanks&, const Progress&) override;
  void reducescatter(const Reductions&) override;
  void broadcast(const Broadcasts&) override;
  void alltoall(const Alltoall&) override;
  // It takes as much ordinary memory as the tensor has.
  void run_on_host(const Reduction&, const std::function<void(const Reduction&)>&) override;

 private:
  // Device memory. Either pointer is null if that copy is not needed.
  struct Operand {
    const char* from;
    char* to;
    Chunker::Span span;
  };
  // Takes a chunk, and the pinned memory that holds it, which is null without a device.
  using Exchange = std::function<void(const Chunk&, char*)>;

  void stage(const std::vector<Operand>& operands, const Exchange& exchange);
  void stage(const Reductions& reductions, const std::function<void(const Reductions&)>& reduce);
  char* pinned(size_t half);
  void await(const Device::Event& event) const;

  Device* const device_;
  const Topology& topology_;
  Transport& host_;
  const Fault& fault_;
  char* pinned_ = nullptr;  // two chunks, from the first use
};

}  // namespace hvdtf
