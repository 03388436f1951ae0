#include "move/allreduce.h"

#include <cstring>

#include "move/cpu.h"

namespace hvdtf {
namespace {

// Up to this many bytes from all ranks, everyone summing everything beats a second barrier.
constexpr size_t kTinyBytes = 64 << 10;

// Part of a tensor, and its place in a chunk.
struct Piece {
  bool is_cast() const { return of->dtype != of->formula.dtype; }
  const char* input() const { return of->input + first * kDtypes[of->dtype].size; }
  char* output() const { return of->output + first * kDtypes[of->dtype].size; }
  void write_to(char* chunk) const {
    if (of->input) convert(of->dtype, input(), of->formula.dtype, chunk + offset, count);
  }
  size_t bytes() const { return count * kDtypes[of->formula.dtype].size; }
  // An output that is also the input is in the cache already.
  bool is_streamed(size_t batch_bytes) const {
    return batch_bytes >= kStreamedBytes && !is_cast() && of->output != of->input;
  }
  void read_from(const char* chunk, size_t batch_bytes) const {
    if (!of->output) return;
    if (is_streamed(batch_bytes)) return stream(chunk + offset, output(), bytes());
    convert(of->formula.dtype, chunk + offset, of->dtype, output(), count);
  }

  const Reduction* of;
  size_t first;
  size_t count;
  size_t offset;
};

// With several hosts, the formula is split between the two stages. Half types divide first, or
// the host's sum could overflow where the average would not.
bool divides_on_host(const Formula& formula) { return is_half(formula.dtype); }

Formula host_part(Formula formula) {
  formula.postscale = 1;
  if (!divides_on_host(formula)) formula.divisor = 1;
  return formula;
}

Formula network_part(Formula formula) {
  formula.prescale = 1;
  if (divides_on_host(formula)) formula.divisor = 1;
  return formula;
}

// Each rank publishes the slices that it doesn't own, sums its own, and collects the others.
class Allreduce {
 public:
  static constexpr bool kPublishes = true;

  struct Chunk {
    template <class Visit>
    void for_each_in(Range range, Visit visit) const {
      for (const Piece& piece : pieces) {
        size_t size = kDtypes[piece.of->formula.dtype].size;
        Range part = range.within({piece.offset, piece.offset + piece.count * size});
        if (part.size() == 0) continue;
        visit(Piece{piece.of, piece.first + (part.begin - piece.offset) / size, part.size() / size,
                    part.begin});
      }
    }

    std::vector<Piece> pieces;
    size_t bytes;
    size_t completes;  // how many reductions end in or before this chunk
  };

  Allreduce(Pipeline& pipeline, const std::vector<Reduction>& reductions,
            const std::function<void(size_t)>& finished)
      : topology_(pipeline.topology),
        host_(pipeline.host),
        scratch_(pipeline.scratch.data()),
        reductions_(reductions),
        finished_(finished),
        sources_(std::max(topology_.local_size, topology_.host_count())) {
    for (const Reduction& r : reductions) bytes_ += r.count * kDtypes[r.formula.dtype].size;
    auto is_present = [&](int rank) { return !pipeline.is_absent(rank); };
    for (int local = 0; local < topology_.local_size; ++local) {
      if (is_present(topology_.hosts[topology_.host][local])) local_givers_.push_back(local);
    }
    for (int host = 0; has_network() && host < topology_.host_count(); ++host) {
      const std::vector<int>& ranks = topology_.hosts[host];
      if (std::any_of(ranks.begin(), ranks.end(), is_present)) giving_hosts_.push_back(host);
    }
  }

  bool cut(Chunk& chunk) {
    chunk.pieces.clear();
    chunk.bytes = 0;
    while (next_ < reductions_.size() && chunk.bytes < host_.chunk_bytes()) {
      const Reduction& reduction = reductions_[next_];
      size_t size = kDtypes[reduction.formula.dtype].size;
      size_t count = std::min(reduction.count - taken_, (host_.chunk_bytes() - chunk.bytes) / size);
      if (count > 0) chunk.pieces.push_back({&reduction, taken_, count, chunk.bytes});
      chunk.bytes += (count * size + 15) / 16 * 16;  // aligned for any dtype
      taken_ += count;
      if (taken_ == reduction.count) ++next_, taken_ = 0;
    }
    chunk.completes = next_;
    return chunk.bytes > 0;
  }

  void publish(const Chunk& chunk, uint64_t step) {
    char* slot = host_.slot(topology_.local_rank, step);
    for_others(chunk, [&](const Piece& piece) { piece.write_to(slot); });
    chunk.for_each_in(own_slice(chunk), [&](const Piece& piece) {
      if (piece.is_cast()) piece.write_to(slot);
    });
  }

  void build(const Chunk& chunk, uint64_t step, char* result) {
    if (local_givers_.empty()) return;
    chunk.for_each_in(own_slice(chunk), [&](const Piece& piece) {
      point_at_sources(piece, step, !piece.is_cast());
      const Formula& formula = piece.of->formula;
      // Not straight into the result: memcpy takes lines from other cores' caches much faster.
      const bool is_output =
          !has_network() && piece.of->output && !piece.is_cast() && !piece.is_streamed(bytes_);
      char* sum = is_output ? piece.output() : scratch_ + piece.offset;
      reduce(has_network() ? host_part(formula) : formula, sources_.data(), local_givers_.size(),
             sum, piece.count);
      std::memcpy(result + piece.offset, sum, piece.bytes());
      if (!has_network() && !is_output) piece.read_from(scratch_, bytes_);
    });
  }

  void start(const Chunk& chunk, Crossing& crossing, char* result, uint64_t turn) {
    crossing.start_reduction(result, chunk.bytes, turn);
  }

  void merge(const Chunk& chunk, Crossing& crossing, char* result) {
    chunk.for_each_in(crossing.own_slice(), [&](const Piece& piece) {
      for (size_t i = 0; i < giving_hosts_.size(); ++i) {
        sources_[i] = crossing.version(giving_hosts_[i], piece.offset);
      }
      reduce(network_part(piece.of->formula), sources_.data(), giving_hosts_.size(),
             result + piece.offset, piece.count);
    });
  }

  void collect(const Chunk& chunk, const char* result) {
    auto read = [&](const Piece& piece) { piece.read_from(result, bytes_); };
    has_network() ? chunk.for_each_in({0, chunk.bytes}, read) : for_others(chunk, read);
    finished_(chunk.completes);
  }

  bool is_tiny() const { return !has_network() && bytes_ * topology_.local_size <= kTinyBytes; }

  void sum_everything() {
    for (Chunk chunk; cut(chunk);) {
      uint64_t step = host_.step();
      for (const Piece& piece : chunk.pieces)
        piece.write_to(host_.slot(topology_.local_rank, step));
      host_.finish_step();
      for (const Piece& piece : chunk.pieces) {
        if (!piece.of->output) continue;
        point_at_sources(piece, step, false);
        char* to = piece.is_cast() ? scratch_ + piece.offset : piece.output();
        reduce(piece.of->formula, sources_.data(), local_givers_.size(), to, piece.count);
        if (piece.is_cast()) piece.read_from(scratch_, bytes_);
      }
    }
  }

 private:
  bool has_network() const { return topology_.host_count() > 1; }

  Range own_slice(const Chunk& chunk) const {
    return slice_of(chunk.bytes, topology_.local_rank, topology_.local_size);
  }

  template <class Visit>
  void for_others(const Chunk& chunk, Visit visit) const {
    chunk.for_each_in({0, own_slice(chunk).begin}, visit);
    chunk.for_each_in({own_slice(chunk).end, chunk.bytes}, visit);
  }

  void point_at_sources(const Piece& piece, uint64_t step, bool own_is_unpublished) {
    for (size_t i = 0; i < local_givers_.size(); ++i) {
      bool is_input = own_is_unpublished && local_givers_[i] == topology_.local_rank;
      sources_[i] = is_input ? piece.input() : host_.slot(local_givers_[i], step) + piece.offset;
    }
  }

  const Topology& topology_;
  Host& host_;
  char* const scratch_;
  const std::vector<Reduction>& reductions_;
  const std::function<void(size_t)>& finished_;
  std::vector<const char*> sources_;
  std::vector<int> local_givers_, giving_hosts_;  // those that have not joined
  size_t bytes_ = 0;
  size_t next_ = 0;   // the first reduction that has not been cut whole
  size_t taken_ = 0;  // how many of its elements have
};

}  // namespace

void allreduce(Pipeline& pipeline, const std::vector<Reduction>& reductions,
               const std::function<void(size_t)>& finished) {
  Allreduce collective(pipeline, reductions, finished);
  collective.is_tiny() ? collective.sum_everything() : pipeline.run(collective);
  finished(reductions.size());
}

}  // namespace hvdtf
