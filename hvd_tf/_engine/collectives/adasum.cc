#include "collectives/adasum.h"

#include "util/range.h"

namespace hvdtf {
namespace {

using Values = std::vector<double>;

// This rank's slice of every rank's tensor. Zeros, which Adasum ignores, stand for joined ranks.
std::vector<Values> exchange_slices(const Context& context, const Reduction& tensor) {
  const int me = context.topology.rank, size = context.topology.size;
  const size_t own_bytes = tensor.slice(me, size).size();
  std::vector<char> received(own_bytes * size);
  Alltoall exchange{{}, 0};
  for (int rank = 0; rank < size; ++rank) {
    const Range theirs = tensor.slice(rank, size);
    const bool has_input = !context.joined.contains(me);
    exchange.blocks.push_back({has_input ? tensor.input + theirs.begin : nullptr,
                               has_input ? theirs.size() : 0, received.data() + rank * own_bytes,
                               context.joined.contains(rank) ? 0 : own_bytes});
    exchange.largest = std::max(exchange.largest, theirs.size());
  }
  context.host.alltoall(exchange);
  std::vector<Values> slices(size, Values(own_bytes / kDtypes[tensor.dtype].size));
  for (int rank = 0; rank < size && own_bytes > 0; ++rank) {
    convert(tensor.dtype, exchange.blocks[rank].to, kFloat64,
            reinterpret_cast<char*>(slices[rank].data()), slices[rank].size());
  }
  return slices;
}

void merge_level(const Context& context, std::vector<Values>& slices, size_t distance) {
  Values sums;  // a.b, |a|^2 and |b|^2 of each pair
  for (size_t left = 0; left + distance < slices.size(); left += 2 * distance) {
    const Values &a = slices[left], &b = slices[left + distance];
    double ab = 0, aa = 0, bb = 0;
    for (size_t i = 0; i < a.size(); ++i) ab += a[i] * b[i], aa += a[i] * a[i], bb += b[i] * b[i];
    sums.insert(sums.end(), {ab, aa, bb});
  }
  char* bytes = reinterpret_cast<char*>(sums.data());
  // Joined ranks hold slices too, so none is left out here.
  context.host.allreduce({{kFloat64, {kFloat64, HVDTF_SUM, 1, 1, 1}, bytes, bytes, sums.size()}},
                         {});

  const double* sum = sums.data();
  for (size_t left = 0; left + distance < slices.size(); left += 2 * distance, sum += 3) {
    auto weight = [&](double norm) { return norm > 0 ? 1 - sum[0] / (2 * norm) : 1; };
    const double of_a = weight(sum[1]), of_b = weight(sum[2]);
    Values &a = slices[left], &b = slices[left + distance];
    for (size_t i = 0; i < a.size(); ++i) a[i] = of_a * a[i] + of_b * b[i];
  }
}

}  // namespace

void adasum(const Context& context, const Reduction& tensor) {
  const int size = context.topology.size;
  std::vector<Values> slices = exchange_slices(context, tensor);
  for (int distance = 1; distance < size; distance *= 2) merge_level(context, slices, distance);

  // Scaling every input scales the result alike.
  for (double& value : slices[0]) value *= tensor.formula.prescale * tensor.formula.postscale;
  std::vector<char> own(tensor.slice(context.topology.rank, size).size());
  if (!own.empty()) {
    convert(kFloat64, reinterpret_cast<char*>(slices[0].data()), tensor.dtype, own.data(),
            slices[0].size());
  }
  Broadcasts broadcasts;
  for (int rank = 0; rank < size; ++rank) {
    const Range range = tensor.slice(rank, size);
    broadcasts.push_back(
        {rank, own.data(), tensor.output ? tensor.output + range.begin : nullptr, range.size()});
  }
  context.host.broadcast(broadcasts);
}

}  // namespace hvdtf
