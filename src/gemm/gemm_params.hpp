// What the matmuls' entry points hand to their back ends.
#pragma once

#include <cstdint>

#include "core/matrix.hpp"
#include "gpu/runtime/queue.hpp"
#include "simd/isa.hpp"
#include "spotweld/gemm.hpp"

namespace spotweld {

/// The shape of an [m, k] matrix times the transpose of an [n, k] one. Only k can be zero.
struct GemmShape {
  std::int64_t m, n, k;
};

/// out = activation(product + bias) + residual. `Layout` is Matrix, or GridRows for rows that are
/// not evenly spaced.
template <class Layout>
struct EpilogueParamsFor {
  Row bias;
  Activation activation = Activation::kNone;
  Layout residual, out;
};

template <class Layout>
struct LinearParamsFor {
  GemmShape shape = {};
  Layout x;
  Matrix weight;
  EpilogueParamsFor<Layout> epilogue;

  SPOTWELD_INLINE DType dtype() const { return weight.first.dtype; }
};

using EpilogueParams = EpilogueParamsFor<Matrix>;
using LinearParams = LinearParamsFor<Matrix>;
/// A "skinny" matmul has at most kMaxSkinnyRows rows, as in decoding. Each row must get the same
/// bits that it would get alone.
using SkinnyParams = LinearParamsFor<GridRows>;

/// A strided batch of matmuls of one shape, with no epilogue.
struct LinearBatch {
  static constexpr int kMaxCount = 65535;

  LinearParams first = {};
  int count = 1;
  std::int64_t x_bytes = 0, weight_bytes = 0, out_bytes = 0;  ///< The batch strides.
  /// Lets the skinny kernel put off its pdl_wait() to its end. It may then run beside earlier
  /// kernels, back to the last one that calls pdl_launch_dependents() only after its own
  /// pdl_wait(). Those kernels must not touch its output or write its operands.
  bool overlaps_predecessor = false;
  /// Keeps the skinny kernel's prefetch short. Set this if L2 may hold much of the weight already,
  /// which a long prefetch would evict.
  bool limits_prefetch = false;

  SPOTWELD_INLINE LinearParams operator[](int index) const {
    LinearParams entry{
        first.shape, first.x, first.weight, {{}, Activation::kNone, {}, first.epilogue.out}};
    entry.x.first.data += index * x_bytes;
    entry.weight.first.data += index * weight_bytes;
    entry.epilogue.out.first.data += index * out_bytes;
    return entry;
  }
};

template <simd::Isa>
void linear_cpu(const LinearParams& p);
template <simd::Isa>
void linear_cpu(const SkinnyParams& p);

void linear_cuda(const LinearParams& p, const gpu::Queue& queue);
void linear_cuda(const SkinnyParams& p, const gpu::Queue& queue);
void linear_cuda(const LinearBatch& batch, const gpu::Queue& queue);

}  // namespace spotweld
