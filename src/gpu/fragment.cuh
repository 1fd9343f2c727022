// A warp's 16 rows of a product. As an accumulator, a lane has some columns of two of them. As a
// OperandFragment they are 16-bit, and the `a` operands of mma: a pack of each lane for every 16
// columns. In shared memory a OperandFragment is a box of swizzled() lines.
#pragma once

#include <array>
#include <cstddef>

#include "gpu/convert.cuh"
#include "gpu/mma.cuh"
#include "gpu/sm90/tma.cuh"
#include "gpu/warp.cuh"

namespace spotweld::gpu {

/// Which of the lane's two rows an element of an accumulator is in.
__device__ constexpr int row_of(int element) { return element / 2 % 2; }

template <int N>
__device__ __forceinline__ Floats<N> scale_rows(const Floats<N>& sums, const Floats<2>& factors) {
  return Floats<N>::from([&](int i) { return sums[i] * factors[row_of(i)]; });
}

/// Over the lane's own columns.
template <int N>
__device__ __forceinline__ Floats<2> row_sums(const Floats<N>& values) {
  Floats<4> sums = values.template part<4>(0);
#pragma unroll
  for (int i = 1; i < N / 4; ++i) sums = sums + values.template part<4>(i);
  return {sums[0] + sums[1], sums[2] + sums[3]};
}

/// Over all columns, skipping NaN. The whole warp calls this together.
template <int N>
__device__ __forceinline__ Floats<2> row_max(const Floats<N>& values) {
  const auto larger = [](float a, float b) { return fmaxf(a, b); };
  Floats<4> peaks = values.template part<4>(0);
#pragma unroll
  for (int i = 4; i < N; ++i) peaks.data[i % 4] = larger(peaks[i % 4], values[i]);
  return Floats<2>::from(
      [&](int row) { return lane_reduce(larger(peaks[2 * row], peaks[2 * row + 1]), 4, larger); });
}

template <std::size_t kPacks>
using OperandFragment = std::array<uint4, kPacks>;

/// Of a lane's part of an accumulator.
template <class T, int N>
__device__ __forceinline__ OperandFragment<N / 8> to_operand_fragment(const Floats<N>& sums) {
  OperandFragment<N / 8> strip;
#pragma unroll
  for (int i = 0; i < N / 8; ++i) strip[i] = Pack<T>::narrow(sums.template part<8>(i)).bits;
  return strip;
}

/// What this lane gives ldmatrix_x4() or stmatrix_x4() for one of a box's packs.
template <std::size_t kPacks>
__device__ __forceinline__ unsigned fragment_address(unsigned box, int pack) {
  constexpr int kLineBytes = 2 * kPacks * kPackBytes;
  const unsigned lane = lane_id();
  return box + swizzled<kLineBytes>(lane % 16 * kLineBytes + (2 * pack + lane / 16) * kPackBytes);
}

/// Needs Hopper.
template <std::size_t kPacks>
__device__ __forceinline__ void store_fragment(unsigned box, const OperandFragment<kPacks>& strip) {
#pragma unroll
  for (int i = 0; i < kPacks; ++i) stmatrix_x4(fragment_address<kPacks>(box, i), strip[i]);
}

/// The warp stages `strip_of(box)` for each of some boxes side by side, and has TMA
/// write them. It first waits for the engine to be done with what `staging` held.
template <int kBoxes, int kWidth, class StripOf>
__device__ __forceinline__ void tma_store_fragments(const TensorMap& map, unsigned staging, int row,
                                                    int column, StripOf strip_of) {
  constexpr int kBytes = kMmaRows * kWidth * 2;
  tma_store_wait<0>();
  __syncwarp();
#pragma unroll
  for (int box = 0; box < kBoxes; ++box) store_fragment(staging + box * kBytes, strip_of(box));
  tma_store_fence();
  __syncwarp();
  if (!elect_one()) return;
#pragma unroll
  for (int box = 0; box < kBoxes; ++box)
    map.store(staging + box * kBytes, row, column + box * kWidth);
  tma_store_commit();
}

}  // namespace spotweld::gpu
