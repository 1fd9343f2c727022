// A Hopper consumer's 16-bit output, rounded in registers and written by TMA.
#pragma once

#include "gemm/epilogue/register_epilogue.cuh"
#include "gemm/sm90/output.cuh"
#include "gpu/fragment.cuh"

namespace spotweld::gemm {

/// Lines of 128 bytes, unless they are written one by one and a thread has no registers to spare
/// for that many values.
constexpr gpu::Box output_box(const Tile& tile, bool at_once) {
  const bool spare = tile.consumer_rows() * tile.columns <= 128 * 128;
  return {gpu::kMmaRows, tile.columns % 64 == 0 && (at_once || spare) ? 64 : 32};
}

/// Nothing is applied to the sums, and a warp can stage them all.
template <class Output>
SPOTWELD_INLINE bool writes_at_once(const Tile& tile, const Output& output) {
  const EpilogueParams& epilogue = output.epilogue;
  return !Output::kHasFunctor && tile.stages_whole_output() && !epilogue.bias &&
         epilogue.activation == Activation::kNone && !epilogue.residual;
}

/// A warp's writer of output, a box at a time or all at once.
template <class Output, Tile kTile>
class BoxWriter {
 public:
  /// The output is aligned and 16-bit.
  static bool suits(const GemmShape& shape, const EpilogueParams& epilogue) {
    return size_of(epilogue.out.first.dtype) == 2 && shape.n % 8 == 0 &&
           gpu::suits_tma(epilogue.out, shape.m, shape.n) && suits_strip_epilogue(epilogue);
  }

  static gpu::Box box(const Output& output) {
    return output_box(kTile, writes_at_once(kTile, output));
  }

  /// `staging` is the warp's own kTile.staging_bytes.
  __device__ BoxWriter(const gpu::TensorMap& map, const Output& output, const GemmShape& shape,
                       unsigned staging)
      : map_(map),
        output_(output),
        shape_(shape),
        staging_(staging),
        epilogue_(output.epilogue, shape) {}

  /// Comes before the tile's main loop.
  __device__ __forceinline__ void prepare(const TileOrigin<kTile>& origin) {
    if constexpr (kFetchesEarly) fetch(origin, 0);
  }

  __device__ __forceinline__ void write(const TileOrigin<kTile>& origin,
                                        const TileSums<kTile>& sums) {
    if constexpr (kTile.stages_whole_output()) {
      if (writes_at_once(kTile, output_)) return write_at_once(origin, sums);
    }
    if constexpr (!kFetchesEarly) {
      epilogue_.forget();
      fetch(origin, 0);
    }
    constexpr int kBoxes = sizeof sums / sizeof(Values);
#pragma unroll 1
    for (int box = 0; box < kBoxes; ++box) {
      const Values y = epilogue_(pick<kColumns / 2>(sums, box));
      if (box + 1 < kBoxes) fetch(origin, box + 1);
      const auto at = origin.template of_part<kColumns>(box);
      const auto packs = narrow(mapped(at, y));

      const unsigned buffer = staging_ + written_++ % kBuffers * kBoxBytes;
      gpu::tma_store_wait<kBuffers - 1>();
      __syncwarp();
      gpu::store_fragment(buffer, packs);
      gpu::tma_store_fence();
      __syncwarp();
      if (gpu::elect_one()) {
        map_.store(buffer, at.row, at.column);
        gpu::tma_store_commit();
      }
    }
  }

  /// Before the block exits, and its shared memory goes.
  __device__ __forceinline__ void drain() { gpu::tma_store_wait<0>(); }

 private:
  static constexpr int kColumns = output_box(kTile, false).columns;
  static constexpr int kBoxBytes = gpu::kMmaRows * kColumns * 2;
  static constexpr int kBuffers = kTile.staging_bytes / kBoxBytes;
  /// The widest main loops of FP8 have no registers to keep the first box's addends in.
  static constexpr bool kFetchesEarly = !kTile.scaled || kTile.columns < 192;
  using T = typename Output::Half;
  using Values = Floats<kColumns / 2>;

  __device__ __forceinline__ void fetch(const TileOrigin<kTile>& origin, int box) {
    const auto at = origin.template of_part<kColumns>(box);
    epilogue_.fetch(at.row, at.column);
  }

  __device__ __forceinline__ void write_at_once(const TileOrigin<kTile>& origin,
                                                const TileSums<kTile>& sums) const {
    constexpr int kWidth = output_box(kTile, true).columns, kBoxes = kTile.columns / kWidth;
    gpu::tma_store_fragments<kBoxes, kWidth>(
        map_, staging_, origin.row, origin.column,
        [&](int box) { return narrow(sums.template part<kWidth / 2>(box)); });
  }

  __device__ __forceinline__ Values mapped(const TileOrigin<kTile>& at, const Values& y) const {
    const unsigned lane = gpu::lane_id();
    return Values::from([&](int i) {
      return output_.map({0, shape_.m, shape_.n}, at.row + lane / 4 + i / 2 % 2 * 8,
                         at.column + i / 4 * 8 + lane % 4 * 2 + i % 2, y[i]);
    });
  }

  template <int N>
  __device__ __forceinline__ auto narrow(const Floats<N>& y) const {
    return as_half<T>(output_.epilogue.out.first.dtype,
                      [&]<class Half> { return gpu::to_operand_fragment<Half>(y); });
  }

  const gpu::TensorMap& map_;
  const Output& output_;
  const GemmShape& shape_;
  unsigned staging_;
  unsigned written_ = 0;
  StripEpilogue<T, kColumns> epilogue_;
};

}  // namespace spotweld::gemm
