// The local steps of a lookup in a sharded table: before the ids travel, and after they have.
#pragma once

#include "collective.h"
#include "table_blocks.h"

namespace hvdtf_shim {

// In place of its ids, a rank may send every owner one of these.
constexpr Int64 kBadId = -1;  // and then that id, so that all ranks can name it
constexpr Int64 kIsDone = -2;

inline Status unknown_vectors(InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->Vector(c->UnknownDim()));
  return Status();
}

// `distinct` is sorted by owner, and `places` gives each id's index in it.
REGISTER_OP("HvdTfSplitIds")
    .Input("ids: int64")
    .Input("is_done: bool")
    .Output("distinct: int64")
    .Output("splits: int32")
    .Output("places: int32")
    .OF_TABLE.SetShapeFn(unknown_vectors);

class SplitIdsKernel : public TableKernel {
 public:
  using TableKernel::TableKernel;

  void Compute(tf::OpKernelContext* context) override {
    const Int64* ids = context->input(0).flat<Int64>().data();
    const Int64 count = context->input(0).NumElements();
    OP_REQUIRES(context, count < (1 << 30), error("got " + std::to_string(count) + " ids at once"));
    Int64* distinct;
    int32_t *splits, *places;
    OP_REQUIRES_OK(context, output(context, 1, {ranks_}, &splits));
    OP_REQUIRES_OK(context, output(context, 2, {count}, &places));

    std::vector<Int64> notice;
    const Int64* bad = std::find_if(ids, ids + count, [&](Int64 x) { return x < 0 || x >= rows_; });
    if (bad != ids + count) notice = {kBadId, *bad};
    if (context->input(1).scalar<bool>()()) notice = {kIsDone};
    if (!notice.empty()) {
      const Int64 length = notice.size();
      OP_REQUIRES_OK(context, output(context, 0, {ranks_ * length}, &distinct));
      for (int i = 0; i < ranks_; ++i)
        std::copy(notice.begin(), notice.end(), distinct + i * length);
      std::fill_n(splits, ranks_, length);
      std::fill_n(places, count, 0);
      return;
    }

    Numbering numbering(count);
    for (Int64 i = 0; i < count; ++i) places[i] = numbering.merged(ids[i]);
    std::vector<int32_t> sorted;
    for (Int64 id : numbering.keys) sorted.push_back(owner(id));
    place_by_owner(sorted, splits);
    OP_REQUIRES_OK(context, output(context, 0, {static_cast<Int64>(sorted.size())}, &distinct));
    for (size_t i = 0; i < sorted.size(); ++i) distinct[sorted[i]] = numbering.keys[i];
    for (Int64 i = 0; i < count; ++i) places[i] = sorted[places[i]];
  }
};

// `own_rows` are those of this rank's part that the ranks have asked for.
REGISTER_OP("HvdTfOwnIds")
    .Input("ids: int64")
    .Input("splits: int32")
    .Output("own_rows: int64")
    .Output("own_splits: int32")
    .Output("are_all_done: bool")
    .OF_TABLE.SetShapeFn([](InferenceContext* c) {
      TF_RETURN_IF_ERROR(unknown_vectors(c));
      c->set_output(2, c->Scalar());
      return Status();
    });

class OwnIdsKernel : public TableKernel {
 public:
  using TableKernel::TableKernel;

  void Compute(tf::OpKernelContext* context) override {
    const Int64* ids = context->input(0).flat<Int64>().data();
    const int32_t* splits = context->input(1).flat<int32_t>().data();
    const Int64 count = context->input(0).NumElements();
    int32_t* own_splits;
    OP_REQUIRES_OK(context, output(context, 1, {ranks_}, &own_splits));
    int done = 0;
    const Int64* block = ids;
    for (int peer = 0; peer < ranks_; block += splits[peer++]) {
      const Int64 head = splits[peer] ? block[0] : 0;
      OP_REQUIRES(context, head != kBadId,
                  error("has the ids 0 to " + std::to_string(rows_ - 1) + ", but rank " +
                        std::to_string(peer) + " looked up " + std::to_string(block[1]) + "."));
      own_splits[peer] = head == kIsDone ? 0 : splits[peer];
      done += head == kIsDone;
    }
    Int64* rows;
    bool* are_all_done;
    OP_REQUIRES_OK(context, output(context, 0, {count - done}, &rows));
    OP_REQUIRES_OK(context, output(context, 2, {}, &are_all_done));
    *are_all_done = done == ranks_;
    for (Int64 i = 0; i < count; ++i) {
      if (ids[i] != kIsDone) *rows++ = ids[i] - first_;
    }
  }
};

// Passes the vectors on. Its gradient, in tables/lookup.py, goes to the variable.
REGISTER_OP("HvdTfLookedUp")
    .Input("vectors: T")
    .Input("ids: int64")
    .Input("variable: resource")
    .Output("output: T")
    .Attr("T: {float, double}")
    .Attr("index_offset: int")
    .Attr("dense_rows: int")
    .SetShapeFn(same_shapes);

class LookedUpKernel : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;
  void Compute(tf::OpKernelContext* context) override { context->set_output(0, context->input(0)); }
  bool IsExpensive() override { return false; }
};

REGISTER_KERNEL_BUILDER(Name("HvdTfSplitIds").Device(tf::DEVICE_CPU), SplitIdsKernel);
REGISTER_KERNEL_BUILDER(Name("HvdTfOwnIds").Device(tf::DEVICE_CPU), OwnIdsKernel);
REGISTER_KERNEL_BUILDER(Name("HvdTfLookedUp").Device(tf::DEVICE_CPU), LookedUpKernel);

}  // namespace hvdtf_shim
