#pragma once

#include "gpu/communicator.h"
#include "gpu/packer.h"
#include "move/allreduce.h"

namespace hvdtf {

// Moves tensors from device to device over NCCL. It only queues work on the device's stream.
//
// Work goes in waves: one launch packs the small tensors into a buffer, one NCCL group moves the
// buffer and the large tensors, and one launch unpacks and scales.
class Direct {
 public:
  static constexpr size_t kBufferBytes = 32 << 20;
  // From here on, a call of its own costs a tensor less than two copies would.
  static constexpr size_t kLargeBytes = 2 << 20;

  // `version` is the oldest NCCL of any rank.
  Direct(const Device& device, Communicator& communicator, int version, const std::string& ptx);
  Direct(const Direct&) = delete;
  ~Direct();

  bool can_reduce(const Formula& formula) const;
  bool can_swap() const { return version_ >= nccl::kWithSend; }
  void allreduce(std::vector<Reduction> reductions);
  void spread(std::vector<Parcel> parcels, int rank);

 private:
  // One tensor. Its call counts elements of `element_bytes` on the wire.
  struct Shipment {
    Communicator::Call call;
    size_t element_bytes;
    Packer::Cast before, after;
    bool gives;
  };

  void ship_in_place(const Shipment& shipment);
  void ship_packed(const Shipment& shipment);
  void flush();

  const Device& device_;
  Communicator& communicator_;
  const int version_;
  Packer packer_;
  char* buffer_ = nullptr;

  // The wave being planned.
  std::vector<Packer::Move> packing_, unpacking_;
  std::vector<Communicator::Call> calls_;
  size_t last_packed_ = 0;  // in calls_, once used_ is above 0
  size_t used_ = 0;
};

}  // namespace hvdtf
