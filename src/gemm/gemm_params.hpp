// What the matmuls' entry points hand to their back ends.
#pragma once

#include <cstdint>

#include "core/matrix.hpp"
#include "gpu/runtime/queue.hpp"
#include "simd/isa.hpp"
#include "spotweld/gemm.hpp"

namespace spotweld {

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
  /// They may run beside the launches before them, back to one that calls pdl_launch_dependents()
  /// only after pdl_wait(). Those must touch none of their output, and write no operand.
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
