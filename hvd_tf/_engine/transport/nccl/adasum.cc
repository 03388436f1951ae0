// Adasum on the device. Its result is a weighted sum of the ranks' inputs, and the weights follow
// from their dot products. So only those products go to the host, and an allreduce does the rest.

#include <cmath>
#include <numeric>

#include "transport/nccl/nccl_transport.h"
#include "util/range.h"

namespace hvdtf {
namespace {

using dot_kernel::pair_count;
using pack_kernel::kThreads;

// The end of the packing buffer holds partial sums, and the rest holds slices of the inputs.
constexpr size_t kSumsBytes = 8 << 20;
constexpr size_t kSlicesBytes = NcclTransport::kBufferBytes - kSumsBytes;
// Enough to fill a GPU, with few partial sums to copy out.
constexpr size_t kMostBlocks = 128;
// A merged vector that is this much shorter than its terms has lost too many digits.
constexpr double kMostCancellation = 30;

// Each rank's weight, from merging as collectives/adasum.h says. None if they would be inexact.
std::optional<std::vector<double>> find_weights(const double* products, int size) {
  std::vector<double> weights(size, 1);
  auto product = [&](size_t i, size_t j) {
    return products[pair_count(std::max(i, j)) + std::min(i, j)];
  };
  auto dot = [&](Range a, Range b) {
    double sum = 0;
    for (size_t i = a.begin; i < a.end; ++i)
      for (size_t j = b.begin; j < b.end; ++j) sum += weights[i] * weights[j] * product(i, j);
    return sum;
  };
  auto is_exact = [&](Range ranks) {
    double terms = 0;
    for (size_t i = ranks.begin; i < ranks.end; ++i)
      terms += weights[i] * weights[i] * product(i, i);
    return std::isfinite(terms) &&
           terms <= dot(ranks, ranks) * kMostCancellation * kMostCancellation;
  };
  const size_t end = size;
  for (size_t distance = 1; distance < end; distance *= 2) {
    for (size_t left = 0; left + distance < end; left += 2 * distance) {
      const Range a{left, left + distance}, b{a.end, std::min(a.end + distance, end)};
      const double ab = dot(a, b);
      for (const Range& side : {a, b}) {
        const double norm = dot(side, side), weight = norm > 0 ? 1 - ab / (2 * norm) : 1;
        if (std::abs(weight) > 1e30) return std::nullopt;  // the kernel scales in float32
        for (size_t i = side.begin; i < side.end; ++i) weights[i] *= weight;
      }
      if (!is_exact({a.begin, b.end})) return std::nullopt;
    }
  }
  return weights;
}

}  // namespace

Reductions NcclTransport::adasum(const Reductions& tensors, const JoinedRanks& joined,
                                 Transport& host) {
  const size_t pairs = pair_count(size_);
  if (!communicator_.can_send() || pairs * kThreads * sizeof(double) > kSumsBytes) return tensors;
  std::vector<double> products = sliced_dot_products(tensors, joined);
  char* bytes = reinterpret_cast<char*>(products.data());
  // Joined ranks hold slices too, so none is left out here.
  host.allreduce({{kFloat64, {kFloat64, HVDTF_SUM, 1, 1, 1}, bytes, bytes, products.size()}}, {});

  Reductions others;
  for (size_t i = 0; i < tensors.size(); ++i) {
    Reduction sum = tensors[i];
    if (const auto weights = find_weights(&products[i * pairs], size_)) {
      sum.formula = {is_half(sum.dtype) ? kFloat32 : sum.dtype, HVDTF_SUM, (*weights)[rank_],
                     sum.formula.prescale * sum.formula.postscale, 1};
      queue_allreduce(sum, joined);
    } else {
      others.push_back(sum);
    }
  }
  flush();
  return others;
}

std::vector<double> NcclTransport::sliced_dot_products(const Reductions& tensors,
                                                       const JoinedRanks& joined) {
  const size_t pairs = pair_count(size_);
  char* const sums = buffer_ + kSlicesBytes;
  std::vector<double> products;
  std::vector<size_t> lengths;  // of the runs of partial sums that are still on the device
  size_t used = 0;
  auto collect = [&] {
    const Reduction partial{kFloat64, {}, sums, nullptr, used / sizeof(double)};
    fallback_.run_on_host(partial, [&](const Reduction& on_host) {
      const double* next = reinterpret_cast<const double*>(on_host.input);
      for (size_t length : lengths) {
        products.push_back(std::accumulate(next, next + length, 0.0));
        next += length;
      }
    });
    lengths.clear();
    used = 0;
  };
  for (const Reduction& tensor : tensors) {
    const unsigned blocks =
        std::max<size_t>(1, std::min(tensor.count / size_ / (16 * kThreads), kMostBlocks / pairs));
    const size_t bytes = pairs * blocks * kThreads * sizeof(double);
    if (used + bytes > kSumsBytes) collect();
    device_.fill_with_zeros(sums + used, bytes);
    const Reduction uncompressed{tensor.dtype, {tensor.dtype, HVDTF_SUM, 1, 1, 1}, {}, {}, 0};
    const auto type = make_call(Communicator::Call::kAllreduce, uncompressed).before.from;
    queue_dot_products(tensor, joined,
                       {type, blocks, buffer_, 0, 0, reinterpret_cast<double*>(sums + used)});
    lengths.insert(lengths.end(), pairs, blocks * kThreads);
    used += bytes;
  }
  collect();
  return products;
}

void NcclTransport::queue_dot_products(const Reduction& tensor, const JoinedRanks& joined,
                                       dot_kernel::Table table) {
  const size_t room = kSlicesBytes / size_ / 16 * 16;
  size_t largest = 0;
  for (int rank = 0; rank < size_; ++rank)
    largest = std::max(largest, tensor.slice(rank, size_).size());
  for (size_t at = 0; at < largest; at += room) {
    const size_t own = piece_size(tensor.slice(rank_, size_).size(), at, room);
    table.stride = aligned(own);
    table.count = own / kDtypes[tensor.dtype].size;
    Alltoall exchange{{}, room};
    for (int rank = 0; rank < size_; ++rank) {
      const Range theirs = tensor.slice(rank, size_);
      const size_t sent = tensor.input ? piece_size(theirs.size(), at, room) : 0;
      char* to = buffer_ + rank * table.stride;
      if (joined.contains(rank) && own > 0) device_.fill_with_zeros(to, own);
      exchange.blocks.push_back({sent ? tensor.input + theirs.begin + at : nullptr, sent, to,
                                 joined.contains(rank) ? 0 : own});
    }
    communicator_.run(&exchange, 1, device_.stream);
    if (own > 0) packer_.add_dot_products(table, size_);
  }
}

}  // namespace hvdtf
