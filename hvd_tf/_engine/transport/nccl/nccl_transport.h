#pragma once

#include <optional>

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

  // What NCCL cannot do goes to `fallback`.
  NcclTransport(const Device& device, Communicator& communicator, Transport& fallback,
                const Topology& topology, bool has_bfloat16, const std::string& ptx);
  NcclTransport(const NcclTransport&) = delete;
  ~NcclTransport() override;

  void allreduce(const Reductions&, const JoinedRanks&, const Progress&) override;
  void reducescatter(const Reductions&) override;
  void broadcast(const Broadcasts&) override;
  void allgather(const std::vector<Broadcasts>&, const JoinedRanks&) override;
  void alltoall(const Alltoall&) override;
  void alltoalls(const std::vector<Alltoall>&) override;
  Reductions adasum(const Reductions&, const JoinedRanks&, Transport& host) override;
  void run_on_host(const Reduction& tensor,
                   const std::function<void(const Reduction&)>& algorithm) override {
    fallback_.run_on_host(tensor, algorithm);
  }
  void abort() override { communicator_.abort(); }

 private:
  // One tensor. Its call counts elements of `element_bytes` on the wire.
  struct TensorCall {
    size_t own_element_bytes() const {
      return before.is_copy() ? element_bytes : pack_kernel::size_of(before.from);
    }

    Communicator::Call call;
    size_t element_bytes;
    Packer::Cast before, after;
    bool has_input;
  };

  bool can_reduce(const Formula& formula) const;
  static TensorCall make_call(Communicator::Call::Kind kind, const Reduction& reduction);
  // A rank that has joined has no tensors, so then everything goes through the buffer.
  void queue_allreduce(const Reduction& reduction, const JoinedRanks& joined);
  void queue_broadcasts(Broadcasts broadcasts, const JoinedRanks& joined);
  // Takes one tensor's reductions, one for each rank.
  void queue_reducescatter(const Reduction* parts);
  void queue_in_place(const TensorCall& tensor);
  void queue_packed(const TensorCall& tensor);
  void flush();

  // For each tensor, the dot products of this rank's slice of each pair of ranks' inputs.
  std::vector<double> sliced_dot_products(const Reductions& tensors, const JoinedRanks& joined);
  void queue_dot_products(const Reduction& tensor, const JoinedRanks& joined,
                          dot_kernel::Table table);

  const Device& device_;
  Communicator& communicator_;
  Transport& fallback_;
  const int rank_;
  const int size_;
  const int largest_host_;
  const bool has_bfloat16_;
  Packer packer_;
  char* buffer_ = nullptr;

  // The group being planned.
  std::vector<Packer::Move> packing_, unpacking_;
  std::vector<Communicator::Call> calls_;
  std::optional<size_t> last_packed_;  // the call that the next packed tensor may extend
  bool gives_zeros_ = false;           // to the sums in the buffer, since this rank has joined
  size_t used_ = 0;
};

}  // namespace hvdtf
