// Operations on a warp's 16 rows of an MMA result, in the layout that gpu/mma.cuh describes.
//
// In the FP32 accumulator, each lane holds some columns of two rows. Rounding it to 16 bits gives
// an OperandFragment. That can be the A operand of another MMA, as P is in attention, or it can go
// to swizzled shared memory for a TMA store.
#pragma once

#include <array>
#include <cstddef>

#include "gpu/convert.cuh"
#include "gpu/mma.cuh"
#include "gpu/sm90/tma.cuh"
#include "gpu/warp.cuh"

namespace spotweld::gpu {

/// Returns which of the lane's two rows, 0 or 1, an accumulator element belongs to.
__device__ constexpr int row_of(int element) { return element / 2 % 2; }

/// Multiplies each of the lane's two rows by its own factor.
template <int N>
__device__ __forceinline__ Floats<N> scale_rows(const Floats<N>& acc, const Floats<2>& factors) {
  return Floats<N>::from([&](int i) { return acc[i] * factors[row_of(i)]; });
}

/// Sums each of the lane's two rows over this lane's columns only. A full row sum still needs a
/// reduction over the four lanes that share the row.
template <int N>
__device__ __forceinline__ Floats<2> row_sums(const Floats<N>& values) {
  Floats<4> sums = values.template part<4>(0);
#pragma unroll
  for (int i = 1; i < N / 4; ++i) sums = sums + values.template part<4>(i);
  return {sums[0] + sums[1], sums[2] + sums[3]};
}

/// Returns the maximum of each of the lane's two rows over all columns, ignoring NaN. The whole
/// warp must call this.
template <int N>
__device__ __forceinline__ Floats<2> row_max(const Floats<N>& values) {
  Floats<4> maxima = values.template part<4>(0);
#pragma unroll
  for (int i = 4; i < N; ++i) maxima.data[i % 4] = fmaxf(maxima[i % 4], values[i]);
  return Floats<2>::from(
      [&](int row) { return lane_max(fmaxf(maxima[2 * row], maxima[2 * row + 1]), 4); });
}

/// A lane's share of 16 rows of 16-bit values, laid out as the A operand of mma(). Each pack covers
/// 16 columns.
template <std::size_t kPacks>
using OperandFragment = std::array<uint4, kPacks>;

/// Rounds a lane's accumulator elements to T. The two layouts match, so no shuffle is needed.
template <class T, int N>
__device__ __forceinline__ OperandFragment<N / 8> to_operand_fragment(const Floats<N>& acc) {
  OperandFragment<N / 8> fragment;
#pragma unroll
  for (int i = 0; i < N / 8; ++i) fragment[i] = Pack<T>::narrow(acc.template part<8>(i)).bits;
  return fragment;
}

/// Returns the address that this lane passes to ldmatrix_x4() or stmatrix_x4() to move one pack of
/// a fragment. `box` is the smem address of a swizzled tile of 16 rows and 16 * kPacks columns.
template <std::size_t kPacks>
__device__ __forceinline__ unsigned fragment_address(unsigned box, int pack) {
  constexpr int kRowBytes = 2 * kPacks * kPackBytes;
  const unsigned lane = lane_id();
  return box + swizzled<kRowBytes>(lane % 16 * kRowBytes + (2 * pack + lane / 16) * kPackBytes);
}

/// Writes a warp's fragment to the swizzled tile at smem address `box`. Requires SM90.
template <std::size_t kPacks>
__device__ __forceinline__ void store_fragment(unsigned box,
                                               const OperandFragment<kPacks>& fragment) {
#pragma unroll
  for (int i = 0; i < kPacks; ++i) stmatrix_x4(fragment_address<kPacks>(box, i), fragment[i]);
}

/// Like stmatrix_x4(), but transposes each matrix.
__device__ __forceinline__ void stmatrix_x4_trans(unsigned address, uint4 words) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
      : "memory");
}

/// Writes the transpose of a warp's fragment to a swizzled tile of 64 columns at smem address
/// `box`. The fragment's 16 rows become the columns from `column` on. Requires SM90.
template <std::size_t kPacks>
__device__ __forceinline__ void store_fragment_transposed(unsigned box, unsigned column,
                                                          const OperandFragment<kPacks>& fragment) {
  constexpr int kRowBytes = 128;
  const unsigned lane = lane_id();
  const unsigned first = swizzled<kRowBytes>((lane / 16 * 8 + lane % 8) * kRowBytes + 2 * column +
                                             lane / 8 % 2 * kPackBytes);
#pragma unroll
  for (int i = 0; i < kPacks; ++i) stmatrix_x4_trans(box + first + 16 * i * kRowBytes, fragment[i]);
}

/// Writes a warp's 16 rows to global memory at (`row`, `column`), as kBoxes adjacent TMA boxes of
/// kWidth columns. `fragment_of(box)` supplies each box, which passes through the smem at
/// `staging`. The function first waits until the warp's earlier TMA stores have finished reading
/// that memory.
template <int kBoxes, int kWidth, class FragmentOf>
__device__ __forceinline__ void tma_store_fragments(const TensorMap& map, unsigned staging, int row,
                                                    int column, FragmentOf fragment_of) {
  constexpr int kBoxBytes = kMmaRows * kWidth * 2;
  tma_store_wait<0>();
  __syncwarp();
#pragma unroll
  for (int box = 0; box < kBoxes; ++box)
    store_fragment(staging + box * kBoxBytes, fragment_of(box));
  tma_store_fence();
  __syncwarp();
  if (!elect_one()) return;
#pragma unroll
  for (int box = 0; box < kBoxes; ++box)
    map.store(staging + box * kBoxBytes, row, column + box * kWidth);
  tma_store_commit();
}

}  // namespace spotweld::gpu
