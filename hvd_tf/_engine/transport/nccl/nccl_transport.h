#pragma once

#include "gpu/packer.h"
#include "transport/nccl/communicator.h"

namespace hvdtf {

// Moves tensors from device to device over NCCL. It only queues work on the device's stream.
//
// Work goes in groups: one launch packs the small tensors into a buffer, one NCCL group moves the
// buffer and the large tensors, and one launch unpacks and scales.
class NcclTransport : public Transport {
 public:
  static constexpr size_t kBufferBytes = 32 << 20;
  // From here on, a call of its own costs a tensor less than two copies would.
  static constexpr size_t kLargeBytes = 2 << 20;

  // `version` is the oldest NCCL of any rank. What NCCL cannot do goes to `fallback`.
  NcclTransport(const Device& device, Communicator& communicator, Transport& fallback, int rank,
                int version, const std::string& ptx);
  NcclTransport(const NcclTransport&) = delete;
  ~NcclTransport() override;

  // No rank may have joined.
  void allreduce(const Reductions&, const JoinedRanks&, const Progress&) override;
  void reducescatter(const Reductions&) override;
  void broadcast(const Broadcasts&) override;
  void alltoall(const Alltoall&) override;
  void run_on_host(const Reduction& tensor,
                   const std::function<void(const Reduction&)>& algorithm) override {
    fallback_.run_on_host(tensor, algorithm);
  }
  void abort() override { communicator_.abort(); }

 private:
  // One tensor. Its call counts elements of `element_bytes` on the wire.
  struct TensorCall {
    Communicator::Call call;
    size_t element_bytes;
    Packer::Cast before, after;
    bool has_input;
  };

  bool can_reduce(const Formula& formula) const;
  // Returns those that NCCL cannot do.
  Reductions reduce(const Reductions& reductions);
  void queue_in_place(const TensorCall& tensor);
  void queue_packed(const TensorCall& tensor);
  void flush();

  const Device& device_;
  Communicator& communicator_;
  Transport& fallback_;
  const int rank_;
  const int version_;
  Packer packer_;
  char* buffer_ = nullptr;

  // The group being planned.
  std::vector<Packer::Move> packing_, unpacking_;
  std::vector<Communicator::Call> calls_;
  size_t last_packed_ = 0;  // in calls_, once used_ is above 0
  size_t used_ = 0;
};

}  // namespace hvdtf
