// A warp's 16 rows of a product. As an accumulator, a lane has some columns of two of them. As a
// Strip they are 16-bit, and the `a` operands of mma: a pack of each lane for every 16 columns. In
// shared memory a Strip is a box of swizzled() lines.
#pragma once

#include <array>
#include <cstddef>

#include "gpu/convert.cuh"
#include "gpu/mma.cuh"
#include "gpu/tma.cuh"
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
__device__ __forceinline__ Floats<2> row_peaks(const Floats<N>& values) {
  const auto larger = [](float a, float b) { return fmaxf(a, b); };
  Floats<4> peaks = values.template part<4>(0);
#pragma unroll
  for (int i = 4; i < N; ++i) peaks.lane[i % 4] = larger(peaks[i % 4], values[i]);
  return Floats<2>::from(
      [&](int row) { return lane_reduce(larger(peaks[2 * row], peaks[2 * row + 1]), 4, larger); });
}

template <std::size_t kPacks>
using Strip = std::array<uint4, kPacks>;

/// Of a lane's part of an accumulator.
template <class T, int N>
__device__ __forceinline__ Strip<N / 8> narrow_strip(const Floats<N>& sums) {
  Strip<N / 8> strip;
#pragma unroll
  for (int i = 0; i < N / 8; ++i) strip[i] = Pack<T>::narrow(sums.template part<8>(i)).bits;
  return strip;
}

/// What this lane gives load_matrices() or store_matrices() for one of a box's packs.
template <std::size_t kPacks>
__device__ __forceinline__ unsigned strip_address(unsigned box, int pack) {
  constexpr int kLineBytes = 2 * kPacks * kPackBytes;
  const unsigned lane = this_lane();
  return box + swizzled<kLineBytes>(lane % 16 * kLineBytes + (2 * pack + lane / 16) * kPackBytes);
}

/// Needs Hopper.
template <std::size_t kPacks>
__device__ __forceinline__ void store_strip(unsigned box, const Strip<kPacks>& strip) {
#pragma unroll
  for (int i = 0; i < kPacks; ++i) store_matrices(strip_address<kPacks>(box, i), strip[i]);
}

/// The warp stages `strip_of(box)` for each of some boxes side by side, and has the copy engine
/// write them. It first waits for the engine to be done with what `staging` held.
template <int kBoxes, int kWidth, class StripOf>
__device__ __forceinline__ void write_strips(const TensorMap& map, unsigned staging, int row,
                                             int column, StripOf strip_of) {
  constexpr int kBytes = kMmaRows * kWidth * 2;
  wait_for_box_stores<0>();
  __syncwarp();
#pragma unroll
  for (int box = 0; box < kBoxes; ++box) store_strip(staging + box * kBytes, strip_of(box));
  publish_to_engine();
  __syncwarp();
  if (!elected()) return;
#pragma unroll
  for (int box = 0; box < kBoxes; ++box)
    map.store(staging + box * kBytes, row, column + box * kWidth);
  commit_box_stores();
}

}  // namespace spotweld::gpu
