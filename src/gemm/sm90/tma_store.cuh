// The Hopper matmul's fast epilogue for 16-bit outputs.
//
// A warp applies the epilogue in the accumulator's own layout, rounds once, writes the result to
// its staging buffer with stmatrix, and has TMA store it. It works through the tile in TMA boxes of
// 16 rows, and loads the next box's bias and residual while it stores this one. If there is no
// epilogue, the loop is unrolled, and a staging buffer that is large enough takes all boxes at
// once.
#pragma once

#include "gemm/epilogue/register_epilogue.cuh"
#include "gemm/sm90/output.cuh"
#include "gpu/fragment.cuh"

namespace spotweld::gemm {

/// A box is 64 columns wide, or 128 bytes, if those divide the tile. It is half that if there is an
/// epilogue and the accumulator leaves no registers for so many values.
constexpr gpu::Box output_box(const Tile& tile, bool bare) {
  const bool has_spare_registers = tile.consumer_rows() * tile.columns <= 128 * 128;
  return {gpu::kMmaRows, tile.columns % 64 == 0 && (bare || has_spare_registers) ? 64 : 32};
}

/// True if there is no epilogue to apply.
template <class Output>
SPOTWELD_INLINE bool is_bare(const Output& output) {
  const EpilogueParams& epilogue = output.epilogue;
  return !Output::kHasFunctor && !epilogue.bias && epilogue.activation == Activation::kNone &&
         !epilogue.residual;
}

/// One consumer warp's stores.
template <class Output, Tile kTile>
class TmaStore {
 public:
  static bool suits(const GemmShape& shape, const EpilogueParams& epilogue) {
    return suits_tma_store(shape, epilogue);
  }

  static gpu::Box box(const Output& output) { return output_box(kTile, is_bare(output)); }

  /// `staging` is the smem address of the warp's own kTile.staging_bytes.
  __device__ TmaStore(const gpu::TensorMap& map, const Output& output, const GemmShape& shape,
                      unsigned staging)
      : map_(map),
        output_(output),
        shape_(shape),
        staging_(staging),
        epilogue_(output.epilogue, shape) {}

  /// Call this before the mainloop, which then hides the loads of the first bias and residual.
  __device__ __forceinline__ void prepare(const TileOrigin<kTile>& origin) {
    if constexpr (kFetchesEarly) fetch(origin, 0);
  }

  __device__ __forceinline__ void store(const TileOrigin<kTile>& origin,
                                        const TileAcc<kTile>& acc) {
    if (is_bare(output_)) return store_bare(origin, acc);
    if constexpr (!kFetchesEarly) {
      epilogue_.discard();
      fetch(origin, 0);
    }
    constexpr int kBoxes = sizeof acc / sizeof(Values);
#pragma unroll 1
    for (int box = 0; box < kBoxes; ++box) {
      const Values y = epilogue_(select_subtile<kColumns / 2>(acc, box));
      if (box + 1 < kBoxes) fetch(origin, box + 1);
      const auto at = origin.template of_subtile<kColumns>(box);
      store_box<kColumns>(at, apply_functor(at, y));
    }
  }

  /// Waits until TMA has read the staging buffer, before the CTA exits or uses it for other data.
  __device__ __forceinline__ void drain() { gpu::tma_store_wait<0>(); }

 private:
  static constexpr int kColumns = output_box(kTile, false).columns;
  /// An FP8 mainloop has no registers to spare for the first box's bias and residual.
  static constexpr bool kFetchesEarly = !kTile.scaled;
  using T = typename Output::Half;
  using Values = Floats<kColumns / 2>;

  __device__ __forceinline__ void fetch(const TileOrigin<kTile>& origin, int box) {
    const auto at = origin.template of_subtile<kColumns>(box);
    epilogue_.fetch(at.row, at.column);
  }

  template <int kWidth>
  __device__ __forceinline__ void store_box(const TileOrigin<kTile>& at,
                                            const Floats<kWidth / 2>& y) {
    constexpr int kBoxBytes = gpu::kMmaRows * kWidth * 2;
    constexpr int kBuffers = kTile.staging_bytes / kBoxBytes;
    const auto fragment = narrow(y);
    // The buffers are used in rotation, so only the oldest store must have been read.
    const unsigned buffer = staging_ + boxes_stored_++ % kBuffers * kBoxBytes;
    gpu::tma_store_wait<kBuffers - 1>();
    __syncwarp();
    gpu::store_fragment(buffer, fragment);
    gpu::tma_store_fence();
    __syncwarp();
    if (gpu::elect_one()) {
      map_.store(buffer, at.row, at.column);
      gpu::tma_store_commit();
    }
  }

  __device__ __forceinline__ void store_bare(const TileOrigin<kTile>& origin,
                                             const TileAcc<kTile>& acc) {
    constexpr int kWidth = output_box(kTile, true).columns;
    constexpr int kBoxes = kTile.wgmmas * kTile.columns / kWidth;
    if constexpr (kTile.can_stage_whole_tile()) {
      gpu::tma_store_fragments<kBoxes, kWidth>(
          map_, staging_, origin.row, origin.column,
          [&](int box) { return narrow(acc.template part<kWidth / 2>(box)); });
    } else {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        store_box<kWidth>(origin.template of_subtile<kWidth>(box),
                          acc.template part<kWidth / 2>(box));
      }
    }
  }

  __device__ __forceinline__ Values apply_functor(const TileOrigin<kTile>& at,
                                                  const Values& y) const {
    const unsigned lane = gpu::lane_id();
    return Values::from([&](int i) {
      return output_.map({0, shape_.m, shape_.n}, at.row + lane / 4 + i / 2 % 2 * 8,
                         at.column + i / 4 * 8 + lane % 4 * 2 + i % 2, y[i]);
    });
  }

  template <int N>
  __device__ __forceinline__ auto narrow(const Floats<N>& y) const {
    return narrow_fragment<T>(output_.epilogue.out.first.dtype, y);
  }

  const gpu::TensorMap& map_;
  const Output& output_;
  const GemmShape& shape_;
  unsigned staging_;
  unsigned boxes_stored_ = 0;
  RegisterEpilogue<T, kColumns> epilogue_;
};

}  // namespace spotweld::gemm
