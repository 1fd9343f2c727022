// The mainloop of the portable matmuls, which is the same for 16-bit and 8-bit operands.
//
// A stage in smem holds a k-tile of the tile's rows of `a`, and then of `b`. A warp goes through it
// in steps of 32 bytes, the depth of one MMA, and between those refills the previous stage.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gemm/sm80/tile_loader.cuh"
#include "gpu/floats.cuh"
#include "gpu/warp.cuh"

namespace spotweld::gemm::sm80 {

inline constexpr int kStepBytes = 2 * kPackBytes;

/// A warp's place in the CTA's tile.
template <TileConfig kTile>
struct WarpTile {
  static constexpr int kSteps = kTile.k_bytes / kStepBytes / kTile.slices;
  static constexpr int kAccSize = kTile.warp_m * kTile.warp_n / kWarpSize;
  /// Accumulator fragments in row-major order.
  using Acc = Floats<kAccSize>;

  __device__ static unsigned slice() {
    return kTile.slices == 1 ? 0 : warp_id() / kTile.warps_per_slice();
  }
  __device__ static unsigned row() {
    return warp_id() % kTile.warps_per_slice() / (kTile.n / kTile.warp_n) * kTile.warp_m;
  }
  __device__ static unsigned column() {
    return warp_id() % (kTile.n / kTile.warp_n) * kTile.warp_n;
  }
};

/// A warp's operands for one step.
template <TileConfig kTile>
struct Fragments {
  using Warp = WarpTile<kTile>;
  static constexpr int kPacksA = kTile.warp_m / kMmaRows, kPacksB = kTile.warp_n / kMmaRows;

  uint4 a[kPacksA], b[kPacksB];

  __device__ __forceinline__ static Fragments load(unsigned stage, int step) {
    const unsigned lane = lane_id();
    // Under the swizzle, an XOR leads from the warp's first step to any other.
    const auto address = [&](unsigned row, unsigned half) {
      const unsigned first_pack = 2 * Warp::kSteps * Warp::slice() + half;
      return stage + (pack_offset<kTile.k_bytes>(row, first_pack) ^ step * kStepBytes);
    };
    const unsigned a = address(Warp::row() + lane % 16, lane / 16);
    const unsigned b = address(kTile.m + Warp::column() + lane / 16 * 8 + lane % 8, lane / 8 % 2);
    Fragments fragments;
#pragma unroll
    for (int i = 0; i < kPacksA; ++i)
      fragments.a[i] = ldmatrix_x4(a + i * kMmaRows * kTile.k_bytes);
#pragma unroll
    for (int i = 0; i < kPacksB; ++i)
      fragments.b[i] = ldmatrix_x4(b + i * kMmaRows * kTile.k_bytes);
    return fragments;
  }

  /// Calls `mma(acc, a, b)` for each accumulator fragment. Every other row runs backward, so that
  /// each MMA shares an operand with the one before, and can take it from the reuse cache.
  template <class Mma>
  __device__ __forceinline__ void multiply(typename Warp::Acc& acc, Mma mma) const {
    constexpr int kMmasN = 2 * kPacksB;
#pragma unroll
    for (int i = 0; i < kPacksA * kMmasN; ++i) {
      const int row = i / kMmasN, column = row % 2 ? kMmasN - 1 - i % kMmasN : i % kMmasN;
      const uint4& pair = b[column / 2];
      mma(acc.data + 4 * (row * kMmasN + column), a[row],
          column % 2 ? uint2{pair.z, pair.w} : uint2{pair.x, pair.y});
    }
  }
};

/// Multiplies `a` by `b` over `k` columns of T. The whole CTA calls this. `product` has:
///
/// - `add(fragments)`, which takes one step.
/// - `load(stage, k_tile)`, which loads whatever else goes with a k-tile into that stage's slot.
/// - `end_k_tile(stage)`, which follows a k-tile's last step, and may read that slot.
template <TileConfig kTile, class T, class LoaderA, class LoaderB, class Product>
__device__ __forceinline__ void mainloop(const LoaderA& a, const LoaderB& b, std::int64_t k,
                                         std::byte* stages, Product& product) {
  constexpr int kSteps = WarpTile<kTile>::kSteps, kCopySteps = kTile.copy_steps;
  static_assert(kCopySteps <= kSteps);
  constexpr int kDepth = kTile.k_bytes / sizeof(T);
  const auto a_of = [&](int stage) { return stages + stage * kTile.stage_bytes(); };
  const auto b_of = [&](int stage) { return a_of(stage) + kTile.m * kTile.k_bytes; };
  const int k_tiles = static_cast<int>(ceil_div(k, kDepth));
  const int copied_k_tiles = a.is_aligned() && b.is_aligned() ? static_cast<int>(k / kDepth) : 0;

  // `next` is the k-tile to load, and `write_stage` is where it goes.
  int next = 0, write_stage = 0;
  const auto copy = [&](int step) {
    a.template copy<kCopySteps>(a_of(write_stage), next, step);
    b.template copy<kCopySteps>(b_of(write_stage), next, step);
  };
  const auto gather = [&](int step) {
    if (step != 0 || next >= k_tiles) return;
    a.gather(a_of(write_stage), next, k);
    b.gather(b_of(write_stage), next, k);
  };
  const auto commit = [&] {
    if (next < k_tiles) product.load(write_stage, next);
    cp_async_commit();
  };
#pragma unroll 1
  for (; next < kTile.stages - 1; ++next, ++write_stage) {
    if (next < copied_k_tiles) {
#pragma unroll
      for (int step = 0; step < kCopySteps; ++step) copy(step);
    } else {
      gather(0);
    }
    commit();
  }

  const auto multiply_k_tile = [&](auto refill) {
    const int read_stage = write_stage + 1 == kTile.stages ? 0 : write_stage + 1;
    cp_async_wait<kTile.stages - 2>();
    __syncthreads();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      product.add(Fragments<kTile>::load(smem_address(a_of(read_stage)), step));
      refill(step);
    }
    product.end_k_tile(read_stage);
    commit();
    write_stage = read_stage;
  };
  // The first loop spreads its copies among the MMAs, which pays only if they need no branch.
#pragma unroll 1
  for (; next < copied_k_tiles; ++next) multiply_k_tile(copy);
#pragma unroll 1
  for (; next < k_tiles + kTile.stages - 1; ++next) multiply_k_tile(gather);
}

}  // namespace spotweld::gemm::sm80
