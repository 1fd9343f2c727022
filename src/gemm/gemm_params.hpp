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

/// An [m, k] matrix times the transpose of an [n, k] one. Only k can be zero.
struct GemmShape {
  std::int64_t m, n, k;
};

/// out = activation(product + bias) + residual
struct EpilogueParams {
  Row bias;
  Activation activation = Activation::kNone;
  Matrix residual, out;
};

struct LinearParams {
  GemmShape shape = {};
  Matrix x, weight;
  EpilogueParams epilogue;
  /// There are at most kMaxSkinnyRows rows, and each must get the bits that it would alone.
  bool skinny = false;
};

template <simd::Isa>
void linear_cpu(const LinearParams& p);

void linear_cuda(const LinearParams& p, const gpu::Queue& queue);

}  // namespace spotweld
