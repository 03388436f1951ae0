#include "gpu/direct.h"

#include <algorithm>
#include <optional>
#include <tuple>

namespace hvdtf {
namespace {

// NCCL's oldest versions take 2,048 calls in a group.
constexpr size_t kMostCalls = 1024;

// A dtype as NCCL and the kernel see it. A complex number is two floats to both.
struct OnDevice {
  nccl::Type type;
  pack_kernel::Type scaled_as;  // kByte if the kernel can only copy it
  size_t parts = 1;
};

std::optional<OnDevice> on_device(Dtype dtype) {
  switch (dtype) {
    case kBool:
    case kUint8:
      return {{nccl::kU8, pack_kernel::kByte}};
    case kInt8:
      return {{nccl::kI8, pack_kernel::kByte}};
    case kInt32:
      return {{nccl::kI32, pack_kernel::kByte}};
    case kUint32:
      return {{nccl::kU32, pack_kernel::kByte}};
    case kInt64:
      return {{nccl::kI64, pack_kernel::kByte}};
    case kUint64:
      return {{nccl::kU64, pack_kernel::kByte}};
    case kFloat16:
      return {{nccl::kF16, pack_kernel::kFloat16}};
    case kBfloat16:
      return {{nccl::kBf16, pack_kernel::kBfloat16}};
    case kFloat32:
    case kComplex64:
      return {{nccl::kF32, pack_kernel::kFloat32, kDtypes[dtype].size / 4}};
    case kFloat64:
    case kComplex128:
      return {{nccl::kF64, pack_kernel::kFloat64, kDtypes[dtype].size / 8}};
    default:
      return std::nullopt;
  }
}

// Average is a sum that we divide afterwards: ncclAvg multiplies first, which biases bfloat16.
nccl::Op nccl_op(int reduction) {
  if (reduction == HVDTF_MIN) return nccl::kMin;
  if (reduction == HVDTF_MAX) return nccl::kMax;
  return reduction == HVDTF_PRODUCT ? nccl::kProd : nccl::kSum;
}

// Plain copies go as bytes, so that tensors of any dtype share a launch.
Packer::Move make_move(const Packer::Cast& cast, const char* from, char* to, size_t count,
                       size_t element_bytes) {
  if (cast.is_copy()) return {{}, from, to, count * element_bytes};
  return {cast, from, to, count};
}

}  // namespace

Direct::Direct(const Device& device, Communicator& communicator, int version,
               const std::string& ptx)
    : device_(device), communicator_(communicator), version_(version), packer_(device, ptx) {
  device.driver.check(device.driver.cuMemAlloc(&buffer_, kBufferBytes),
                      "allocating 32 MiB for packing; leave that much of the GPU free");
}

Direct::~Direct() { device_.driver.cuMemFree(buffer_); }

bool Direct::can_reduce(const Formula& formula) const {
  std::optional<OnDevice> wire = on_device(formula.dtype);
  if (!wire || (wire->type == nccl::kBf16 && version_ < nccl::kWithBfloat16)) return false;
  if (wire->parts > 1 && formula.reduction == HVDTF_PRODUCT) return false;
  bool scales = formula.prescale != 1 || formula.postscale != 1 || formula.divisor != 1;
  return !scales || wire->scaled_as != pack_kernel::kByte;
}

void Direct::allreduce(std::vector<Reduction> reductions) {
  auto sort_key = [](const Reduction& r) {
    const Formula& f = r.formula;
    return std::tie(f.dtype, f.reduction, r.dtype, f.prescale, f.postscale);
  };
  std::stable_sort(reductions.begin(), reductions.end(),
                   [&](auto& a, auto& b) { return sort_key(a) < sort_key(b); });
  for (const auto& [dtype, formula, input, output, count, is_share] : reductions) {
    const OnDevice own = *on_device(dtype), wire = *on_device(formula.dtype);
    Shipment shipment{
        {false, wire.type, nccl_op(formula.reduction), input, output, count * wire.parts},
        kDtypes[formula.dtype].size / wire.parts,
        {own.scaled_as, wire.scaled_as, formula.prescale, 1},
        {wire.scaled_as, own.scaled_as, formula.postscale, static_cast<unsigned>(formula.divisor)},
        true};
    bool is_large = count * kDtypes[dtype].size >= kLargeBytes;
    bool has_room = dtype == formula.dtype && !is_share;  // in the output, on every rank
    (is_large && has_room) ? ship_in_place(shipment) : ship_packed(shipment);
  }
  flush();
}

void Direct::spread(std::vector<Parcel> parcels, int rank) {
  std::stable_sort(parcels.begin(), parcels.end(),
                   [](const Parcel& a, const Parcel& b) { return a.source < b.source; });
  for (const auto& [source, from, to, bytes] : parcels) {
    if (!to && bytes > 0) throw Error(HVDTF_ENDED, "the GPU has no room for a gathered tensor");
    bool gives = source == rank;
    Shipment shipment{{true, nccl::kU8, source, gives ? from : to, to, bytes}, 1, {}, {}, gives};
    bytes >= kLargeBytes ? ship_in_place(shipment) : ship_packed(shipment);
  }
  flush();
}

void Direct::ship_in_place(const Shipment& shipment) {
  if (calls_.size() == kMostCalls) flush();
  Communicator::Call call = shipment.call;
  if (!shipment.before.is_copy()) {
    packing_.push_back({shipment.before, call.from, call.to, call.count});
    call.from = call.to;
  }
  calls_.push_back(call);
  if (!shipment.after.is_copy())
    unpacking_.push_back({shipment.after, call.to, call.to, call.count});
}

void Direct::ship_packed(const Shipment& shipment) {
  const auto& [call, element_bytes, before, after, gives] = shipment;
  const size_t own_bytes = before.is_copy() ? element_bytes : pack_kernel::size_of(before.from);
  for (size_t at = 0, count; at < call.count; at += count) {
    if (used_ == kBufferBytes || calls_.size() == kMostCalls) flush();
    count = std::min(call.count - at, (kBufferBytes - used_) / element_bytes);
    char* place = buffer_ + used_;
    if (gives) {
      packing_.push_back(
          make_move(before, call.from + at * own_bytes, place, count, element_bytes));
    }
    if (call.to) {
      unpacking_.push_back(make_move(after, place, call.to + at * own_bytes, count, element_bytes));
    }

    // Neighbours in the buffer share a call, and the padding between them travels too.
    auto kind = [](auto& c) { return std::tie(c.is_broadcast, c.type, c.op_or_root); };
    if (used_ == 0 || kind(calls_[last_packed_]) != kind(call)) {
      last_packed_ = calls_.size();
      calls_.push_back({call.is_broadcast, call.type, call.op_or_root, place, place, 0});
    }
    Communicator::Call& shared = calls_[last_packed_];
    shared.count = (place - shared.to) / element_bytes + count;
    used_ += (count * element_bytes + 15) / 16 * 16;
  }
}

void Direct::flush() {
  if (calls_.empty()) return;
  packer_.run(packing_);
  communicator_.run(calls_, device_.stream);
  packer_.run(unpacking_);
  packing_.clear();
  unpacking_.clear();
  calls_.clear();
  used_ = 0;
}

}  // namespace hvdtf
