// The local steps of a sharded table's gradient. tables/gradients.py says what the indices mean.
#pragma once

#include <numeric>

#include "collective.h"
#include "table_blocks.h"

namespace hvdtf_shim {

constexpr Int64 kGroups = 256;

inline Status other_rows(InferenceContext* c) {
  tf::shape_inference::ShapeHandle values;
  TF_RETURN_IF_ERROR(c->WithRank(c->input(1), 2, &values));
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->Vector(c->UnknownDim()));
  c->set_output(1, c->Matrix(c->UnknownDim(), c->Dim(values, 1)));
  return Status();
}

#define REGISTER_ROWS(name)            \
  REGISTER_OP(name)                    \
      .Input("indices: int64")         \
      .Input("values: T")              \
      .Output("output_indices: int64") \
      .Output("output_values: T")      \
      .Attr("T: {float, double}")      \
      .OF_TABLE.SetShapeFn(other_rows)

template <class T>
class RowsKernel : public TableKernel {
 public:
  using TableKernel::TableKernel;

  void Compute(tf::OpKernelContext* context) final {
    const tf::Tensor &indices = context->input(0), &values = context->input(1);
    const bool is_matrix = values.dims() == 2 && values.dim_size(0) == indices.NumElements();
    OP_REQUIRES(context, is_matrix,
                error("got a gradient of shape " + values.shape().DebugString() + " for " +
                      std::to_string(indices.NumElements()) + " rows."));
    OP_REQUIRES_OK(context, run(context, {indices.flat<Int64>().data(), values.flat<T>().data(),
                                          values.dim_size(0), values.dim_size(1)}));
  }

 protected:
  struct Rows {
    const Int64* indices;
    const T* values;
    Int64 count;
    Int64 width;
  };

  virtual Status run(tf::OpKernelContext*, Rows) = 0;

  // Output 1 gets the sums of the rows by their places. A negative place leaves a row out.
  template <class Factor>
  Status sum(tf::OpKernelContext* context, Rows rows, const std::vector<int32_t>& places,
             Int64 count, Factor factor, T** sums) {
    TF_RETURN_IF_ERROR(output(context, 1, {count, rows.width}, sums));
    std::fill_n(*sums, count * rows.width, T(0));
    for (Int64 i = 0; i < rows.count; ++i) {
      if (places[i] >= 0)
        add(rows.values + i * rows.width, factor(i), rows.width, *sums + places[i] * rows.width);
    }
    return Status();
  }

 private:
  // In runs of a fixed length, which compilers vectorize at -O2.
  static void add(const T* __restrict from, T factor, Int64 width, T* __restrict to) {
    for (; width >= 8; width -= 8, from += 8, to += 8) {
      for (int i = 0; i < 8; ++i) to[i] += from[i] * factor;
    }
    for (Int64 i = 0; i < width; ++i) to[i] += from[i] * factor;
  }
};

// Sorts a gradient's rows by owner, and scales them. The indices become id + rows * group.
REGISTER_ROWS("HvdTfSplitRows").Output("splits: int32").Attr("is_mean: bool").Attr("merges: bool");

template <class T>
class SplitRowsKernel : public RowsKernel<T> {
 public:
  explicit SplitRowsKernel(tf::OpKernelConstruction* c) : RowsKernel<T>(c) {
    OP_REQUIRES_OK(c, c->GetAttr("is_mean", &is_mean_));
    OP_REQUIRES_OK(c, c->GetAttr("merges", &merges_));
  }

 private:
  Status run(tf::OpKernelContext* context, typename RowsKernel<T>::Rows rows) override {
    const Int64 whole = this->rows_, own = this->count_;
    const Int64 unsent = whole * (1 + kGroups * this->rank_);
    Numbering numbering(rows.count);
    std::vector<int32_t> places(rows.count, -1), sorted;
    for (Int64 i = 0; i < rows.count; ++i) {
      const Int64 index = rows.indices[i];
      if (index == own) continue;  // the norm is taken anew
      const bool has_arrived = 0 <= index && index < own;
      Int64 key = has_arrived ? index + this->first_ : index - unsent;
      if (key < 0 || key >= whole * kGroups) {
        return this->error(
            "got gradient rows that this rank has not computed. Leave the exchange to "
            "DistributedOptimizer or DistributedGradientTape, and do not allreduce them.");
      }
      if (merges_) key %= whole;
      places[i] = merges_ || key >= whole ? numbering.merged(key) : numbering.apart(key);
    }
    for (Int64 key : numbering.keys) sorted.push_back(this->owner(key % whole));

    const Int64 count = sorted.size();
    Int64* keys;
    int32_t* splits;
    TF_RETURN_IF_ERROR(this->output(context, 0, {count}, &keys));
    TF_RETURN_IF_ERROR(this->output(context, 2, {this->ranks_}, &splits));
    this->place_by_owner(sorted, splits);
    for (Int64 i = 0; i < count; ++i) keys[sorted[i]] = numbering.keys[i];
    for (int32_t& place : places) place = place < 0 ? place : sorted[place];
    const T scale = is_mean_ ? T(1) / this->ranks_ : T(1);
    auto factor = [&](Int64 i) { return rows.indices[i] < own ? T(1) : scale; };
    T* sums;
    return this->sum(context, rows, places, count, factor, &sums);
  }

  bool is_mean_, merges_;
};

// Merges what has arrived, and gives the sum of its squares. The last index is that of the norm,
// whose values are not there yet.
REGISTER_ROWS("HvdTfOwnRows").Output("squares: double").Attr("merges: bool");

template <class T>
class OwnRowsKernel : public RowsKernel<T> {
 public:
  explicit OwnRowsKernel(tf::OpKernelConstruction* c) : RowsKernel<T>(c) {
    OP_REQUIRES_OK(c, c->GetAttr("merges", &merges_));
  }

 private:
  Status run(tf::OpKernelContext* context, typename RowsKernel<T>::Rows rows) override {
    Numbering numbering(rows.count);
    std::vector<int32_t> places(rows.count);
    for (Int64 i = 0; i < rows.count; ++i) {
      const Int64 key = rows.indices[i];
      places[i] = merges_ || key >= this->rows_ ? numbering.merged(key) : numbering.apart(key);
    }
    const Int64 count = numbering.keys.size();
    Int64* indices;
    T* sums;
    double* squares;
    TF_RETURN_IF_ERROR(this->output(context, 0, {count + 1}, &indices));
    TF_RETURN_IF_ERROR(this->output(context, 2, {1}, &squares));
    for (Int64 i = 0; i < count; ++i) indices[i] = numbering.keys[i] % this->rows_ - this->first_;
    indices[count] = this->count_;
    TF_RETURN_IF_ERROR(this->sum(context, rows, places, count, [](Int64) { return T(1); }, &sums));
    double lanes[8] = {};  // one sum would wait for itself in every addition
    const Int64 length = count * rows.width;
    for (Int64 i = 0; i < length; ++i) lanes[i & 7] += static_cast<double>(sums[i]) * sums[i];
    *squares = std::accumulate(lanes, lanes + 8, 0.0);
    return Status();
  }

  bool merges_;
};

// What the optimizer's rule gets: the rows without that of the norm.
REGISTER_ROWS("HvdTfRowsToApply");

template <class T>
class RowsToApplyKernel : public RowsKernel<T> {
 public:
  using RowsKernel<T>::RowsKernel;

 private:
  Status run(tf::OpKernelContext* context, typename RowsKernel<T>::Rows rows) override {
    const Int64 *end = rows.indices + rows.count, own = this->count_;
    if (std::any_of(rows.indices, end, [&](Int64 index) { return index < 0 || index > own; })) {
      return this->error(
          "got a gradient whose rows have not gone to their owners. Take it from the "
          "compute_gradients of DistributedOptimizer, or from DistributedGradientTape.");
    }
    const Int64 count = rows.count - std::count(rows.indices, end, own);
    if (std::find(rows.indices, end, own) == rows.indices + count) {  // as a rule, it is the last
      for (int i = 0; i < 2; ++i) context->set_output(i, context->input(i).Slice(0, count));
      return Status();
    }
    Int64* indices;
    T* values;
    TF_RETURN_IF_ERROR(this->output(context, 0, {count}, &indices));
    TF_RETURN_IF_ERROR(this->output(context, 1, {count, rows.width}, &values));
    for (Int64 i = 0; i < rows.count; ++i) {
      if (rows.indices[i] == own) continue;
      *indices++ = rows.indices[i];
      values = std::copy_n(rows.values + i * rows.width, rows.width, values);
    }
    return Status();
  }
};

#define REGISTER_ROWS_KERNELS(name, Kernel)                                              \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tf::DEVICE_CPU).TypeConstraint<float>("T"),  \
                          Kernel<float>);                                                \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tf::DEVICE_CPU).TypeConstraint<double>("T"), \
                          Kernel<double>)

REGISTER_ROWS_KERNELS("HvdTfSplitRows", SplitRowsKernel);
REGISTER_ROWS_KERNELS("HvdTfOwnRows", OwnRowsKernel);
REGISTER_ROWS_KERNELS("HvdTfRowsToApply", RowsToApplyKernel);

}  // namespace hvdtf_shim
