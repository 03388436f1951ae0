// Which rank holds which rows of a sharded table. tables/blocks.py computes the same.
#pragma once

#include <algorithm>
#include <vector>

#include "compat.h"

namespace hvdtf_shim {

// `rank` is the one that the graph was built for.
#define OF_TABLE \
  Attr("table: string").Attr("rows: int").Attr("ranks: int").Attr("rotation: int").Attr("rank: int")

// The rows are cut into a block for each rank. The first blocks have one row more than the others.
class TableKernel : public tf::OpKernel {
 public:
  explicit TableKernel(tf::OpKernelConstruction* c) : OpKernel(c) {
    OP_REQUIRES_OK(c, c->GetAttr("table", &table_));
    OP_REQUIRES_OK(c, c->GetAttr("rows", &rows_));
    OP_REQUIRES_OK(c, c->GetAttr("ranks", &ranks_));
    OP_REQUIRES_OK(c, c->GetAttr("rotation", &rotation_));
    OP_REQUIRES_OK(c, c->GetAttr("rank", &rank_));
    const bool is_here = hvdtf_query("rank", 0) == rank_ && hvdtf_query("size", 0) == ranks_;
    OP_REQUIRES(c, is_here && rows_ >= ranks_,
                error("was built for rank " + std::to_string(rank_) + " of " +
                      std::to_string(ranks_) + ". Build the model anew, and restore it."));
    short_ = rows_ / ranks_;
    long_blocks_ = rows_ % ranks_;
    const Int64 block = (rank_ + ranks_ - rotation_) % ranks_;
    first_ = block * short_ + std::min(block, long_blocks_);
    count_ = short_ + (block < long_blocks_);
  }

 protected:
  int owner(Int64 id) const {
    const bool is_long = id < long_blocks_ * (short_ + 1);
    return ((is_long ? id / (short_ + 1) : (id - long_blocks_) / short_) + rotation_) % ranks_;
  }

  Status error(const std::string& what) const {
    return to_status(HVDTF_INVALID, "ShardedEmbedding '" + table_ + "' " + what);
  }

  template <class T>
  static Status output(tf::OpKernelContext* context, int index, const tf::TensorShape& shape,
                       T** data) {
    tf::Tensor* tensor;
    TF_RETURN_IF_ERROR(context->allocate_output(index, shape, &tensor));
    *data = tensor->flat<T>().data();
    return Status();
  }

  // Turns each entry's owner into its place in a list that is sorted by owner.
  void place_by_owner(std::vector<int32_t>& owners, int32_t* splits) const {
    std::fill_n(splits, ranks_, 0);
    for (int32_t each : owners) ++splits[each];
    std::vector<int32_t> next(ranks_);
    for (int i = 1; i < ranks_; ++i) next[i] = next[i - 1] + splits[i - 1];
    for (int32_t& each : owners) each = next[each]++;
  }

  std::string table_;
  Int64 rows_, first_, count_;
  int ranks_, rank_;

 private:
  Int64 short_, long_blocks_;
  int rotation_;
};

// Numbers keys in the order of their first appearance. Open addressing, since a step has thousands.
class Numbering {
 public:
  explicit Numbering(size_t most) {
    while ((size_t{1} << bits_) < 2 * most) ++bits_;
    slots_.resize(size_t{1} << bits_, -1);
    keys.reserve(most);
  }

  int32_t merged(Int64 key) {
    size_t at = static_cast<uint64_t>(key) * 0x9e3779b97f4a7c15 >> (64 - bits_);
    while (slots_[at] >= 0 && keys[slots_[at]] != key) at = (at + 1) & (slots_.size() - 1);
    return slots_[at] >= 0 ? slots_[at] : (slots_[at] = apart(key));
  }

  int32_t apart(Int64 key) {
    keys.push_back(key);
    return keys.size() - 1;
  }

  std::vector<Int64> keys;

 private:
  int bits_ = 1;
  std::vector<int32_t> slots_;
};

}  // namespace hvdtf_shim
