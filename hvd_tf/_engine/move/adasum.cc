#include "move/adasum.h"

#include <utility>

#include "move/spread.h"
#include "move/swap.h"

namespace hvdtf {
namespace {

using Values = std::vector<double>;

Range slice(const Reduction& tensor, int rank, int size) {
  return slice_of(tensor.count * kDtypes[tensor.dtype].size, rank, size);
}

// This rank's slice of every rank's tensor. Zeros, which Adasum ignores, stand for joined ranks.
std::vector<Values> trade_slices(Pipeline& pipeline, const Reduction& tensor) {
  const int me = pipeline.topology.rank, size = pipeline.topology.size;
  const size_t own_bytes = slice(tensor, me, size).size();
  std::vector<char> received(own_bytes * size);
  Swap swap{{}, 0};
  for (int rank = 0; rank < size; ++rank) {
    const Range theirs = slice(tensor, rank, size);
    const bool gives = !pipeline.is_absent(me);
    swap.blocks.push_back({gives ? tensor.input + theirs.begin : nullptr, gives ? theirs.size() : 0,
                           received.data() + rank * own_bytes,
                           pipeline.is_absent(rank) ? 0 : own_bytes});
    swap.largest = std::max(swap.largest, theirs.size());
  }
  swap_blocks(pipeline, swap);
  std::vector<Values> slices(size, Values(own_bytes / kDtypes[tensor.dtype].size));
  for (int rank = 0; rank < size && own_bytes > 0; ++rank) {
    convert(tensor.dtype, swap.blocks[rank].to, kFloat64,
            reinterpret_cast<char*>(slices[rank].data()), slices[rank].size());
  }
  return slices;
}

void merge_level(Pipeline& pipeline, std::vector<Values>& slices, size_t distance) {
  Values sums;  // a.b, |a|^2 and |b|^2 of each pair
  for (size_t left = 0; left + distance < slices.size(); left += 2 * distance) {
    const Values &a = slices[left], &b = slices[left + distance];
    double ab = 0, aa = 0, bb = 0;
    for (size_t i = 0; i < a.size(); ++i) ab += a[i] * b[i], aa += a[i] * a[i], bb += b[i] * b[i];
    sums.insert(sums.end(), {ab, aa, bb});
  }
  char* bytes = reinterpret_cast<char*>(sums.data());
  std::vector<int> absent = std::exchange(pipeline.absent, {});  // they hold slices too
  allreduce(pipeline, {{kFloat64, {kFloat64, HVDTF_SUM, 1, 1, 1}, bytes, bytes, sums.size()}},
            [](size_t) {});
  pipeline.absent = std::move(absent);

  const double* sum = sums.data();
  for (size_t left = 0; left + distance < slices.size(); left += 2 * distance, sum += 3) {
    auto weight = [&](double norm) { return norm > 0 ? 1 - sum[0] / (2 * norm) : 1; };
    const double of_a = weight(sum[1]), of_b = weight(sum[2]);
    Values &a = slices[left], &b = slices[left + distance];
    for (size_t i = 0; i < a.size(); ++i) a[i] = of_a * a[i] + of_b * b[i];
  }
}

}  // namespace

void adasum(Pipeline& pipeline, const Reduction& tensor) {
  const int size = pipeline.topology.size;
  std::vector<Values> slices = trade_slices(pipeline, tensor);
  for (int distance = 1; distance < size; distance *= 2) merge_level(pipeline, slices, distance);

  // Scaling every input scales the result alike.
  for (double& value : slices[0]) value *= tensor.formula.prescale * tensor.formula.postscale;
  std::vector<char> own(slice(tensor, pipeline.topology.rank, size).size());
  if (!own.empty()) {
    convert(kFloat64, reinterpret_cast<char*>(slices[0].data()), tensor.dtype, own.data(),
            slices[0].size());
  }
  std::vector<Parcel> parcels;
  for (int rank = 0; rank < size; ++rank) {
    const Range range = slice(tensor, rank, size);
    parcels.push_back(
        {rank, own.data(), tensor.output ? tensor.output + range.begin : nullptr, range.size()});
  }
  spread(pipeline, parcels);
}

}  // namespace hvdtf
