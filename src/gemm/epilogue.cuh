// The end of every matmul kernel: out = activation(product + bias) + residual, rounded once.
#pragma once

#include <cstdint>

#include "activation/activation_functions.hpp"
#include "gemm/gemm_params.hpp"
#include "gpu/convert.cuh"
#include "gpu/mma.cuh"
#include "gpu/warp.cuh"

namespace spotweld::gemm {

using gpu::Floats;
using gpu::Pack;

/// N neighbouring columns of rows that hold T or float. Those past the width are left alone.
///
/// It makes no calls, unlike gpu::AnyPack: one would serialize all the wgmmas of its kernel.
template <class T, int N>
class Columns {
 public:
  __device__ Columns(std::int64_t first, std::int64_t width)
      : first_(first), inside_(min(width - first, std::int64_t{N})) {}

  __device__ __forceinline__ Floats<N> load(const Row& row) const {
    return row.dtype == DType::kFloat32 ? load_as<float>(row) : load_as<T>(row);
  }

  __device__ __forceinline__ void store(const Row& row, const Floats<N>& values) const {
    row.dtype == DType::kFloat32 ? store_as<float>(row, values) : store_as<T>(row, values);
  }

 private:
  __device__ bool are_packs(const Row& row) const {
    return inside_ == N && row.aligned_to(gpu::kPackBytes);
  }

  template <class Element, int kEach = gpu::kPackSize<Element>>
  __device__ __forceinline__ Floats<N> load_as(const Row& row) const {
    if constexpr (N % kEach == 0) {
      if (are_packs(row)) {
        Floats<kEach> parts[N / kEach];
        const auto* packs = reinterpret_cast<const uint4*>(row.as<Element>() + first_);
        for (int i = 0; i < N / kEach; ++i) parts[i] = Pack<Element>{packs[i]}.widen();
        return Floats<N>::from([&](int i) { return parts[i / kEach][i % kEach]; });
      }
    }
    const Element* start = row.as<Element>() + first_ * row.step;
    return Floats<N>::from(
        [&](int i) { return i < inside_ ? static_cast<float>(start[i * row.step]) : 0; });
  }

  template <class Element, int kEach = gpu::kPackSize<Element>>
  __device__ __forceinline__ void store_as(const Row& row, const Floats<N>& values) const {
    if constexpr (N % kEach == 0) {
      if (are_packs(row)) {
        auto* packs = reinterpret_cast<uint4*>(row.as<Element>() + first_);
        for (int i = 0; i < N / kEach; ++i) {
          packs[i] = Pack<Element>::narrow(values.template part<kEach>(i)).bits;
        }
        return;
      }
    }
    Element* start = row.as<Element>() + first_ * row.step;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < inside_) start[i * row.step] = static_cast<Element>(values[i]);
    }
  }

  std::int64_t first_;
  int inside_;
};

/// Finishes the products from `column` on, a multiple of N, as far as they are inside the output.
template <class T, int N, class Layout>
__device__ __forceinline__ void finish(const EpilogueOn<Layout>& epilogue, const GemmShape& shape,
                                       std::int64_t row, std::int64_t column, Floats<N> y) {
  if (row >= shape.m || column >= shape.n) return;
  const Columns<T, N> columns(column, shape.n);
  if (epilogue.bias) y = y + columns.load(epilogue.bias);
  if (epilogue.activation != Activation::kNone) y = activate(epilogue.activation, y);
  if (epilogue.residual) y = y + columns.load(epilogue.residual[row]);
  columns.store(epilogue.out[row], y);
}

/// In shared memory: 8 rows by 32 columns of products, which a warp writes as its accumulators hold
/// them and reads as 8 neighbouring columns to a lane. Neither way has a bank conflict.
class Patch {
 public:
  static constexpr int kRows = 8;
  static constexpr int kColumns = 32;

  /// Where the values that read() gives this lane start.
  __device__ static unsigned row() { return gpu::this_lane() / 4; }
  __device__ static unsigned column() { return gpu::this_lane() % 4 * 8; }

  /// Writes four accumulators that lie side by side: their upper rows to patches[0], and their
  /// lower rows to patches[1].
  __device__ __forceinline__ static void write(Patch* patches, const Floats<16>& sums) {
    const unsigned half = gpu::this_lane() / 2 % 2;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      auto* pairs = reinterpret_cast<float2*>(&patches[i % 2].halves_[half][slot(i / 2, half)]);
      pairs[gpu::this_lane() % 2] = {sums[2 * i], sums[2 * i + 1]};
    }
  }

  __device__ __forceinline__ Floats<8> read() const {
    const float4 low = halves_[0][slot(gpu::this_lane() % 4, 0)];
    const float4 high = halves_[1][slot(gpu::this_lane() % 4, 1)];
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  }

 private:
  __device__ static unsigned slot(unsigned eight, unsigned half) {
    return 4 * row() + (eight ^ half ^ (row() & 2));
  }

  float4 halves_[2][gpu::kWarpSize];
};

/// Part number `index` of a thread's sums, where the index is not known at compile time. Loops over
/// the parts can then stay rolled, which makes an epilogue's code several times smaller.
template <int M, int N, int kFirst = 0, int kCount = N / M>
__device__ __forceinline__ Floats<M> pick(const Floats<N>& sums, int index) {
  if constexpr (kCount == 1) {
    return sums.template part<M>(kFirst).map([](float sum) {
      asm volatile("" : "+f"(sum));  // Makes this a branch, and not a select among all parts.
      return sum;
    });
  } else {
    constexpr int kHalf = kCount / 2;
    if (index < kFirst + kHalf) return pick<M, N, kFirst, kHalf>(sums, index);
    return pick<M, N, kFirst + kHalf, kCount - kHalf>(sums, index);
  }
}

/// Where a warp's sums are in the output: strips of 16 rows by kColumns, kStripStride rows apart.
template <int kColumns, int kStripStride>
struct WarpOrigin {
  std::int64_t row, column;

  /// Where part number `index` starts, of those that are kWidth columns wide.
  template <int kWidth>
  __device__ WarpOrigin of_part(unsigned index) const {
    constexpr unsigned kAcross = kColumns / kWidth;
    return {row + index / kAcross * kStripStride, column + index % kAcross * kWidth};
  }
};

/// Finishes a warp's accumulators, through two patches of its own.
template <class T, int N, class Origin>
__device__ __forceinline__ void finish_warp(const EpilogueParams& epilogue, const GemmShape& shape,
                                            Origin origin, const Floats<N>& sums, Patch* patches) {
#pragma unroll 1
  for (int part = 0; part < N / 16; ++part) {
    const Origin at = origin.template of_part<Patch::kColumns>(part);
    __syncwarp();
    Patch::write(patches, pick<16>(sums, part));
    __syncwarp();
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      finish<T>(epilogue, shape, at.row + i * Patch::kRows + Patch::row(),
                at.column + Patch::column(), patches[i].read());
    }
  }
}

}  // namespace spotweld::gemm
