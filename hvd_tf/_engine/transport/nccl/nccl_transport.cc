#include "transport/nccl/nccl_transport.h"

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

NcclTransport::NcclTransport(const Device& device, Communicator& communicator, Transport& fallback,
                             int rank, int version, const std::string& ptx)
    : device_(device),
      communicator_(communicator),
      fallback_(fallback),
      rank_(rank),
      version_(version),
      packer_(device, ptx) {
  device.driver.check(device.driver.cuMemAlloc(&buffer_, kBufferBytes),
                      "allocating 32 MiB for packing; leave that much of the GPU free");
}

NcclTransport::~NcclTransport() { device_.driver.cuMemFree(buffer_); }

bool NcclTransport::can_reduce(const Formula& formula) const {
  std::optional<OnDevice> wire = on_device(formula.dtype);
  if (!wire || (wire->type == nccl::kBf16 && version_ < nccl::kWithBfloat16)) return false;
  if (wire->parts > 1 && formula.reduction == HVDTF_PRODUCT) return false;
  bool scales = formula.prescale != 1 || formula.postscale != 1 || formula.divisor != 1;
  return !scales || wire->scaled_as != pack_kernel::kByte;
}

void NcclTransport::allreduce(const Reductions& reductions, const JoinedRanks& joined,
                              const Progress& progress) {
  fallback_.allreduce(reduce(reductions), joined);
  progress(reductions.size());
}

void NcclTransport::reducescatter(const Reductions& reductions) {
  fallback_.reducescatter(reduce(reductions));
}

void NcclTransport::alltoall(const Alltoall& alltoall) {
  version_ >= nccl::kWithSend ? communicator_.run(alltoall, device_.stream)
                              : fallback_.alltoall(alltoall);
}

Reductions NcclTransport::reduce(const Reductions& all) {
  Reductions reductions, others;
  for (const Reduction& each : all)
    (can_reduce(each.formula) ? reductions : others).push_back(each);
  auto sort_key = [](const Reduction& r) {
    const Formula& f = r.formula;
    return std::tie(f.dtype, f.reduction, r.dtype, f.prescale, f.postscale);
  };
  std::stable_sort(reductions.begin(), reductions.end(),
                   [&](auto& a, auto& b) { return sort_key(a) < sort_key(b); });
  for (const auto& [dtype, formula, input, output, count, owner] : reductions) {
    const OnDevice own = *on_device(dtype), wire = *on_device(formula.dtype);
    TensorCall tensor{
        {false, wire.type, nccl_op(formula.reduction), input, output, count * wire.parts},
        kDtypes[formula.dtype].size / wire.parts,
        {own.scaled_as, wire.scaled_as, formula.prescale, 1},
        {wire.scaled_as, own.scaled_as, formula.postscale, static_cast<unsigned>(formula.divisor)},
        true};
    bool is_large = count * kDtypes[dtype].size >= kLargeBytes;
    bool has_room =
        dtype == formula.dtype && owner == Reduction::kEveryRank;  // in the output, on every rank
    (is_large && has_room) ? queue_in_place(tensor) : queue_packed(tensor);
  }
  flush();
  return others;
}

void NcclTransport::broadcast(const Broadcasts& given) {
  Broadcasts broadcasts = given;
  std::stable_sort(broadcasts.begin(), broadcasts.end(),
                   [](const Broadcast& a, const Broadcast& b) { return a.root < b.root; });
  for (const auto& [root, from, to, bytes] : broadcasts) {
    if (!to && bytes > 0) throw Error(HVDTF_ENDED, "the GPU has no room for a gathered tensor");
    bool has_input = root == rank_;
    TensorCall tensor{
        {true, nccl::kU8, root, has_input ? from : to, to, bytes}, 1, {}, {}, has_input};
    bytes >= kLargeBytes ? queue_in_place(tensor) : queue_packed(tensor);
  }
  flush();
}

void NcclTransport::queue_in_place(const TensorCall& tensor) {
  if (calls_.size() == kMostCalls) flush();
  Communicator::Call call = tensor.call;
  if (!tensor.before.is_copy()) {
    packing_.push_back({tensor.before, call.from, call.to, call.count});
    call.from = call.to;
  }
  calls_.push_back(call);
  if (!tensor.after.is_copy()) unpacking_.push_back({tensor.after, call.to, call.to, call.count});
}

void NcclTransport::queue_packed(const TensorCall& tensor) {
  const auto& [call, element_bytes, before, after, has_input] = tensor;
  const size_t own_bytes = before.is_copy() ? element_bytes : pack_kernel::size_of(before.from);
  for (size_t at = 0, count; at < call.count; at += count) {
    if (used_ == kBufferBytes || calls_.size() == kMostCalls) flush();
    count = std::min(call.count - at, (kBufferBytes - used_) / element_bytes);
    char* place = buffer_ + used_;
    if (has_input) {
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

void NcclTransport::flush() {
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
