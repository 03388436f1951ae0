#include "transport/nccl/nccl_transport.h"

#include <algorithm>
#include <optional>
#include <tuple>

#include "util/range.h"

namespace hvdtf {
namespace {

using Call = Communicator::Call;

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
std::optional<nccl::Op> nccl_op(int reduction) {
  switch (reduction) {
    case HVDTF_SUM:
    case HVDTF_AVERAGE:
      return nccl::kSum;
    case HVDTF_MIN:
      return nccl::kMin;
    case HVDTF_MAX:
      return nccl::kMax;
    case HVDTF_PRODUCT:
      return nccl::kProd;
    default:
      return std::nullopt;
  }
}

// NCCL sums in the wire's type, where float16 would overflow although the average does not.
Reduction without_overflow(Reduction reduction) {
  if (reduction.dtype == kFloat16 && reduction.formula.divisor > 1)
    reduction.formula.dtype = kFloat32;
  return reduction;
}

[[noreturn]] void throw_no_room() {
  throw Error(HVDTF_ENDED, "the GPU has no room for the output of a collective");
}

// Plain copies go as bytes, so that tensors of any dtype share a launch.
Packer::Move make_move(const Packer::Cast& cast, const char* from, char* to, size_t count,
                       size_t element_bytes) {
  if (cast.is_copy()) return {{}, from, to, count * element_bytes};
  return {cast, from, to, count};
}

}  // namespace

NcclTransport::NcclTransport(const Device& device, Communicator& communicator, Transport& fallback,
                             const Topology& topology, bool has_bfloat16, const std::string& ptx)
    : device_(device),
      communicator_(communicator),
      fallback_(fallback),
      rank_(topology.rank),
      size_(topology.size),
      largest_host_(topology.largest_host),
      has_bfloat16_(has_bfloat16),
      packer_(device, ptx) {
  device.driver.check(device.driver.cuMemAlloc(&buffer_, kBufferBytes),
                      "allocating 32 MiB for packing; leave that much of the GPU free");
}

NcclTransport::~NcclTransport() { device_.driver.cuMemFree(buffer_); }

bool NcclTransport::can_reduce(const Formula& formula) const {
  std::optional<OnDevice> wire = on_device(formula.dtype);
  if (!wire || !nccl_op(formula.reduction)) return false;
  if (wire->type == nccl::kBf16 && !has_bfloat16_) return false;
  if (wire->parts > 1 && formula.reduction == HVDTF_PRODUCT) return false;
  bool scales = formula.prescale != 1 || formula.postscale != 1 || formula.divisor != 1;
  return !scales || wire->scaled_as != pack_kernel::kByte;
}

void NcclTransport::allreduce(const Reductions& all, const JoinedRanks& joined,
                              const Progress& progress) {
  Reductions reductions, others;
  for (const Reduction& each : all) {
    // A rank that has joined gives zeros, which only a sum ignores.
    const bool suits_joined = joined.ranks.empty() || nccl_op(each.formula.reduction) == nccl::kSum;
    can_reduce(each.formula) && suits_joined ? reductions.push_back(without_overflow(each))
                                             : others.push_back(each);
  }
  auto sort_key = [](const Reduction& r) {
    const Formula& f = r.formula;
    return std::tie(f.dtype, f.reduction, r.dtype, f.prescale, f.postscale);
  };
  std::stable_sort(reductions.begin(), reductions.end(),
                   [&](auto& a, auto& b) { return sort_key(a) < sort_key(b); });
  for (const Reduction& each : reductions) queue_allreduce(each, joined);
  flush();
  fallback_.allreduce(others, joined);
  progress(all.size());
}

void NcclTransport::reducescatter(const Reductions& all) {
  Reductions others;
  for (const Reduction* parts = all.data(); parts < all.data() + all.size(); parts += size_) {
    if (can_reduce(parts->formula)) {
      queue_reducescatter(parts);
    } else {
      others.insert(others.end(), parts, parts + size_);
    }
  }
  flush();
  fallback_.reducescatter(others);
}

void NcclTransport::broadcast(const Broadcasts& broadcasts) {
  queue_broadcasts(broadcasts, {});
  flush();
}

void NcclTransport::allgather(const std::vector<Broadcasts>& tensors, const JoinedRanks& joined) {
  Broadcasts uneven;
  for (const Broadcasts& parts : tensors) {
    auto is_even = [&](const Broadcast& part) { return part.bytes == parts[0].bytes; };
    if (parts.size() == size_t(size_) && std::all_of(parts.begin(), parts.end(), is_even)) {
      if (!parts[0].to) throw_no_room();
      const Call call{Call::kAllgather,  nccl::kU8,   0,
                      parts[rank_].from, parts[0].to, parts[0].bytes};
      queue_in_place({call, 1, {}, {}, true});
    } else {
      uneven.insert(uneven.end(), parts.begin(), parts.end());
    }
  }
  queue_broadcasts(uneven, joined);
  flush();
}

void NcclTransport::alltoall(const Alltoall& alltoall) {
  communicator_.can_send() ? communicator_.run(&alltoall, 1, device_.stream)
                           : fallback_.alltoall(alltoall);
}

void NcclTransport::alltoalls(const std::vector<Alltoall>& all) {
  if (!communicator_.can_send_several()) return Transport::alltoalls(all);
  const size_t most = std::max<size_t>(1, kMostCalls / (2 * largest_host_));
  for (size_t at = 0; at < all.size(); at += most)
    communicator_.run(&all[at], std::min(most, all.size() - at), device_.stream);
}

NcclTransport::TensorCall NcclTransport::make_call(Call::Kind kind, const Reduction& reduction) {
  const auto& [dtype, formula, input, output, count, owner, is_discarded] = reduction;
  const OnDevice own = *on_device(dtype), wire = *on_device(formula.dtype);
  return {
      {kind, wire.type, *nccl_op(formula.reduction), input, output, count * wire.parts},
      kDtypes[formula.dtype].size / wire.parts,
      {own.scaled_as, wire.scaled_as, formula.prescale, 1},
      {wire.scaled_as, own.scaled_as, formula.postscale, static_cast<unsigned>(formula.divisor)},
      input != nullptr};
}

void NcclTransport::queue_allreduce(const Reduction& reduction, const JoinedRanks& joined) {
  const TensorCall tensor = make_call(Call::kAllreduce, reduction);
  const bool fits_output = reduction.dtype == reduction.formula.dtype && joined.ranks.empty() &&
                           !reduction.is_discarded_somewhere;
  (reduction.bytes() >= kLargeBytes && fits_output) ? queue_in_place(tensor) : queue_packed(tensor);
}

void NcclTransport::queue_broadcasts(Broadcasts broadcasts, const JoinedRanks& joined) {
  std::stable_sort(broadcasts.begin(), broadcasts.end(),
                   [](const Broadcast& a, const Broadcast& b) { return a.root < b.root; });
  for (const auto& [root, from, to, bytes] : broadcasts) {
    const bool has_input = root == rank_,
               is_in_place = bytes >= kLargeBytes && joined.ranks.empty();
    if (is_in_place && !to) throw_no_room();
    const Call call{Call::kBroadcast, nccl::kU8, root, has_input ? from : to, to, bytes};
    const TensorCall tensor{call, 1, {}, {}, has_input};
    is_in_place ? queue_in_place(tensor) : queue_packed(tensor);
  }
}

// NCCL needs equal parts, and the input must not change. Otherwise the parts are packed, each
// padded to the size of the first, which is the largest.
void NcclTransport::queue_reducescatter(const Reduction* parts) {
  TensorCall own = make_call(Call::kReducescatter, without_overflow(parts[rank_]));
  const size_t most = make_call(Call::kReducescatter, parts[0]).call.count;
  if (parts[0].count == parts[size_ - 1].count && own.before.is_copy() && most > 0) {
    if (!own.call.to) throw_no_room();
    own.call.from = parts[0].input;
    return queue_in_place(own);
  }
  const size_t wire_bytes = own.element_bytes, own_bytes = own.own_element_bytes();
  for (size_t at = 0, count; at < most; at += count) {
    auto room = [&] { return (kBufferBytes - used_) / size_ / 16 * 16; };  // for each part
    if (room() == 0 || calls_.size() == kMostCalls) flush();
    count = std::min(most - at, room() / wire_bytes);
    const size_t stride = aligned(count * wire_bytes);
    char *place = buffer_ + used_, *result = place + rank_ * stride;
    for (int rank = 0; rank < size_; ++rank) {
      const Call part = make_call(Call::kReducescatter, parts[rank]).call;
      const size_t present = piece_size(part.count, at, count);
      if (present == 0) continue;
      const size_t offset = at * own_bytes;
      packing_.push_back(
          make_move(own.before, part.from + offset, place + rank * stride, present, wire_bytes));
      if (part.to)
        unpacking_.push_back(make_move(own.after, result, part.to + offset, present, wire_bytes));
    }
    calls_.push_back({Call::kReducescatter, own.call.type, own.call.op_or_root, place, result,
                      stride / wire_bytes});
    used_ += size_ * stride;
    last_packed_.reset();
  }
}

void NcclTransport::queue_in_place(const TensorCall& tensor) {
  if (calls_.size() == kMostCalls) flush();
  Call call = tensor.call;
  if (!tensor.before.is_copy()) {
    packing_.push_back({tensor.before, call.from, call.to, call.count});
    call.from = call.to;
  }
  calls_.push_back(call);
  if (!tensor.after.is_copy()) unpacking_.push_back({tensor.after, call.to, call.to, call.count});
}

void NcclTransport::queue_packed(const TensorCall& tensor) {
  const auto& [call, element_bytes, before, after, has_input] = tensor;
  const size_t own_bytes = tensor.own_element_bytes();
  for (size_t at = 0, count; at < call.count; at += count) {
    if (used_ == kBufferBytes || calls_.size() == kMostCalls) flush();
    count = std::min(call.count - at, (kBufferBytes - used_) / element_bytes);
    char* place = buffer_ + used_;
    if (has_input) {
      packing_.push_back(
          make_move(before, call.from + at * own_bytes, place, count, element_bytes));
    } else {
      gives_zeros_ |= call.kind == Call::kAllreduce;
    }
    if (call.to) {
      unpacking_.push_back(make_move(after, place, call.to + at * own_bytes, count, element_bytes));
    }

    // Neighbours in the buffer share a call, and the padding between them travels too.
    auto kind = [](auto& c) { return std::tie(c.kind, c.type, c.op_or_root); };
    if (!last_packed_ || kind(calls_[*last_packed_]) != kind(call)) {
      last_packed_ = calls_.size();
      calls_.push_back({call.kind, call.type, call.op_or_root, place, place, 0});
    }
    Call& shared = calls_[*last_packed_];
    shared.count = (place - shared.to) / element_bytes + count;
    used_ += aligned(count * element_bytes);
  }
}

void NcclTransport::flush() {
  if (calls_.empty()) return;
  if (gives_zeros_) device_.fill_with_zeros(buffer_, used_);
  packer_.run(packing_);
  communicator_.run(calls_, device_.stream);
  packer_.run(unpacking_);
  packing_.clear();
  unpacking_.clear();
  calls_.clear();
  last_packed_.reset();
  gives_zeros_ = false;
  used_ = 0;
}

}  // namespace hvdtf
