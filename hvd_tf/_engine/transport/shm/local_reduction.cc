#include "transport/shm/local_reduction.h"

#include <numeric>

#include "kernels/cpu.h"

namespace hvdtf {
namespace {
// Sums return in pieces this large, while they and their inputs are in the first-level cache.
constexpr size_t kReturnedBytes = 16 << 10;
}  // namespace

// Elements of one tensor, and their place in a chunk.
struct LocalReduction::Part {
  bool is_cast() const { return of.dtype != of.formula.dtype; }
  const char* input() const { return of.input + first * kDtypes[of.dtype].size; }
  char* output() const { return of.output + first * kDtypes[of.dtype].size; }
  size_t wire_bytes() const { return count * kDtypes[of.formula.dtype].size; }
  // An output that is also the input is in the cache already, so streaming would not help.
  bool is_streamed(size_t batch_bytes) const {
    return batch_bytes >= kStreamedBytes && !is_cast() && of.output != of.input;
  }
  void write_to(char* chunk, Publisher& publisher) const {
    if (!of.input) return;
    if (!is_cast()) return publisher.copy(input(), chunk + offset, wire_bytes());
    convert(of.dtype, input(), of.formula.dtype, chunk + offset, count);
  }
  void read_from(const char* sum, size_t batch_bytes) const {
    if (!of.output) return;
    if (is_streamed(batch_bytes)) return stream(sum, output(), wire_bytes());
    convert(of.formula.dtype, sum, of.dtype, output(), count);
  }

  const Reduction& of;
  size_t first;
  size_t count;
  size_t offset;
};

LocalReduction::LocalReduction(const Topology& topology, SharedSegment& segment, char* scratch,
                               const Reductions& reductions, const JoinedRanks& joined)
    : topology_(topology),
      segment_(segment),
      scratch_(scratch),
      reductions_(reductions),
      sources_(std::max(topology.local_size, topology.host_count())) {
  for (const Reduction& reduction : reductions) wire_bytes_ += reduction.wire_bytes();
  contributors_.reserve(topology.local_size);
  for (int local = 0; local < topology.local_size; ++local) {
    if (!joined.contains(topology.hosts[topology.host][local])) contributors_.push_back(local);
  }
}

template <class Visit>
void LocalReduction::for_each_part(const Chunk& chunk, Range range, Visit visit) const {
  for (const Chunk::Piece& piece : chunk.pieces) {
    const Range place = range.within(piece.place);
    if (place.size() == 0) continue;
    const Reduction& reduction = reductions_[piece.span];
    const size_t size = kDtypes[reduction.formula.dtype].size;
    const size_t first_byte = piece.first + place.begin - piece.place.begin;
    visit(Part{reduction, first_byte / size, place.size() / size, place.begin});
  }
}

void LocalReduction::point_at_ranks(const Part& part, bool own_is_published) {
  const uint64_t step = segment_.barrier.step() - 1;
  for (size_t i = 0; i < contributors_.size(); ++i) {
    const bool is_input = !own_is_published && contributors_[i] == topology_.local_rank;
    sources_[i] =
        is_input ? part.input() : segment_.buffers.slot(contributors_[i], step) + part.offset;
  }
}

void LocalReduction::publish(const Chunk& chunk, Range own) {
  char* slot = segment_.buffers.slot(topology_.local_rank, segment_.barrier.step());
  auto write = [&](const Part& part) { part.write_to(slot, segment_.input_publisher); };
  for_each_part(chunk, {0, own.begin}, write);
  for_each_part(chunk, {own.end, chunk.bytes}, write);
  // The rank's own range is reduced straight from its input, unless it must be cast first.
  for_each_part(chunk, own, [&](const Part& part) {
    if (part.is_cast()) write(part);
  });
}

// Sums go to private memory first: a copy takes lines from other cores' caches much faster.
const char* LocalReduction::reduce_to_output(const Part& part) {
  point_at_ranks(part, part.is_cast());
  char* streamed = part.of.output && part.is_streamed(wire_bytes_) ? part.output() : nullptr;
  const bool is_direct = part.of.output && !part.is_cast() && !streamed;
  char* sum = is_direct ? part.output() : scratch_;
  reduce(part.of.formula, sources_.data(), contributors_.size(), sum, part.count, streamed);
  if (part.is_cast()) part.read_from(sum, wire_bytes_);
  return sum;
}

void LocalReduction::reduce_to_outputs(const Chunk& chunk, Range own) {
  for_each_part(chunk, own, [&](const Part& part) { reduce_to_output(part); });
}

void LocalReduction::reduce_and_return(const Chunk& chunk, Range own) {
  const uint64_t step = segment_.barrier.step() - 1;
  for_each_part(chunk, own, [&](const Part& whole) {
    const size_t size = kDtypes[whole.of.formula.dtype].size, most = kReturnedBytes / size;
    for (size_t at = 0; at < whole.count; at += most) {
      const Part part{whole.of, whole.first + at, std::min(most, whole.count - at),
                      whole.offset + at * size};
      const char* sum = reduce_to_output(part);
      for (int peer = 0; peer < topology_.local_size; ++peer) {
        if (peer == topology_.local_rank) continue;
        char* slot = segment_.buffers.slot(peer, step);
        segment_.sum_publisher.copy(sum, slot + part.offset, part.wire_bytes());
      }
    }
  });
}

void LocalReduction::collect_returned(const Chunk& chunk, Range own) {
  const char* slot = segment_.buffers.slot(topology_.local_rank, segment_.barrier.step());
  collect(chunk, {0, own.begin}, slot);
  collect(chunk, {own.end, chunk.bytes}, slot);
}

void LocalReduction::reduce_partially(const Chunk& chunk, Range own, char* result) {
  if (contributors_.empty()) return;
  char* sums = topology_.local_size == 1 ? result : scratch_;
  for_each_part(chunk, own, [&](const Part& part) {
    point_at_ranks(part, part.is_cast());
    reduce(within_host(part.of.formula, topology_.local_size), sources_.data(),
           contributors_.size(), sums + part.offset, part.count);
    if (sums == result) return;
    segment_.sum_publisher.copy(sums + part.offset, result + part.offset, part.wire_bytes());
  });
}

void LocalReduction::reduce_whole(const Chunk& chunk) {
  for_each_part(chunk, chunk.all(), [&](const Part& part) {
    if (!part.of.output) return;
    point_at_ranks(part, true);
    char* sum = part.is_cast() ? scratch_ : part.output();
    reduce(part.of.formula, sources_.data(), contributors_.size(), sum, part.count);
    if (part.is_cast()) part.read_from(sum, wire_bytes_);
  });
}

void LocalReduction::reduce_hosts(const Chunk& chunk, Range range,
                                  const std::vector<const char*>& partials,
                                  const std::vector<int>& sizes, bool is_final, char* result) {
  const int ranks = std::accumulate(sizes.begin(), sizes.end(), 0);
  for_each_part(chunk, range, [&](const Part& part) {
    for (size_t i = 0; i < partials.size(); ++i)
      sources_[i] = partials[i] + (part.offset - range.begin);
    const Formula formula = is_final ? between_hosts(part.of.formula, sizes.data())
                                     : within_block(part.of.formula, sizes.data(), ranks);
    reduce(formula, sources_.data(), partials.size(), result + part.offset, part.count);
  });
}

void LocalReduction::collect(const Chunk& chunk, Range range, const char* result) {
  for_each_part(chunk, range,
                [&](const Part& part) { part.read_from(result + part.offset, wire_bytes_); });
}

size_t LocalReduction::completed_by(const Chunk& chunk) const {
  const Chunk::Piece& last = chunk.pieces.back();
  return last.span + (last.first + last.place.size() == reductions_[last.span].wire_bytes());
}

}  // namespace hvdtf
