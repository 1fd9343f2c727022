// What the matmuls' front doors hand to their back ends.
#pragma once

#include <cstdint>

#include "core/rows.hpp"
#include "gpu/queue.hpp"
#include "simd/isa.hpp"
#include "spotweld/gemm.hpp"

namespace spotweld {

/// Evenly spaced rows. The stride is zero if there is one row, or if one is broadcast.
struct Matrix {
  Row first;
  std::int64_t stride_bytes = 0;

  SPOTWELD_INLINE Row operator[](std::int64_t index) const {
    Row row = first;
    row.data += index * stride_bytes;
    return row;
  }
  SPOTWELD_INLINE explicit operator bool() const { return first.present; }

  /// Every row is contiguous, and starts on a multiple of `bytes`.
  SPOTWELD_INLINE bool aligned_to(unsigned bytes) const {
    return first.aligned_to(bytes) && stride_bytes % bytes == 0;
  }
};

inline Matrix matrix_of(const TensorView& matrix) {
  const Rows rows = unmerged_rows(matrix);
  return {rows.first, rows.stride_bytes[0]};
}

/// Rows that need not be evenly spaced.
struct GridRows {
  RowGrid grid = {};
  Rows rows;

  SPOTWELD_INLINE Row operator[](std::int64_t index) const { return rows[grid.locate(index)]; }
  SPOTWELD_INLINE explicit operator bool() const { return rows.first.present; }
};

/// An [m, k] matrix times the transpose of an [n, k] one. Only k can be zero.
struct GemmShape {
  std::int64_t m, n, k;
};

/// out = activation(product + bias) + residual
template <class Layout>
struct EpilogueOn {
  Row bias;
  Activation activation = Activation::kNone;
  Layout residual, out;
};

template <class Layout>
struct LinearOn {
  GemmShape shape = {};
  Layout x;
  Matrix weight;
  EpilogueOn<Layout> epilogue;

  SPOTWELD_INLINE DType dtype() const { return weight.first.dtype; }
};

using EpilogueParams = EpilogueOn<Matrix>;
using LinearParams = LinearOn<Matrix>;
/// At most kMaxSkinnyRows rows, each of which must get the bits that it would alone.
using SkinnyParams = LinearOn<GridRows>;

/// Matmuls of one shape with no epilogue, each of whose operands is so many bytes after the last's.
struct LinearStack {
  static constexpr int kMaxCount = 65535;

  LinearParams first = {};
  int count = 1;
  std::int64_t x_bytes = 0, weight_bytes = 0, out_bytes = 0;
  /// They may run beside the launches before them, back to one that calls release_successor() only
  /// after wait_for_predecessor(). Those must touch none of their output, and write no operand.
  bool overlaps_predecessor = false;
  /// L2 may have much of their weights already, which a long prefetch would evict.
  bool spares_l2 = false;

  SPOTWELD_INLINE LinearParams operator[](int index) const {
    LinearParams one{
        first.shape, first.x, first.weight, {{}, Activation::kNone, {}, first.epilogue.out}};
    one.x.first.data += index * x_bytes;
    one.weight.first.data += index * weight_bytes;
    one.epilogue.out.first.data += index * out_bytes;
    return one;
  }
};

template <simd::Isa>
void linear_cpu(const LinearParams& p);
template <simd::Isa>
void linear_cpu(const SkinnyParams& p);

void linear_cuda(const LinearParams& p, const gpu::Queue& queue);
void linear_cuda(const SkinnyParams& p, const gpu::Queue& queue);
void linear_cuda(const LinearStack& stack, const gpu::Queue& queue);

}  // namespace spotweld
