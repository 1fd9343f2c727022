// The epilogues of a transposed tile, whose accumulator has the output's columns as its rows.
//
// A warp holds only 16 columns of each row of the output, which is too little to store well. So the
// four warps of a consumer put their columns side by side in its staging buffer, a subtile of 32
// rows and 64 columns at a time.
#pragma once

#include <cstdint>

#include "gemm/epilogue/register_epilogue.cuh"
#include "gemm/epilogue/staging_tile.cuh"
#include "gemm/schedule/tiling.hpp"
#include "gpu/fragment.cuh"
#include "gpu/sm90/wgmma.cuh"

namespace spotweld::gemm {

/// Where a consumer's accumulator lies in the output, if its tile is transposed.
template <Tile kTile>
struct TransposedOrigin {
  static constexpr int kSubtileRows = 32, kSubtileColumns = gpu::kWgmmaRows;
  static constexpr int kSubtilesPerWgmma = kTile.wgmma_registers() / 16;

  int row, column, end_row;

  /// A warp's first column in a subtile.
  __device__ static unsigned warp_column() { return gpu::warp_id() % 4 * gpu::kMmaRows; }

  __device__ TransposedOrigin of_subtile(unsigned index) const {
    return {row + static_cast<int>(index % kSubtilesPerWgmma) * kSubtileRows,
            column + static_cast<int>(index / kSubtilesPerWgmma) * kSubtileColumns, end_row};
  }

  /// The next subtile that has rows in the output, which is subtiles() after the last.
  __device__ unsigned after(unsigned index) const {
    const bool ends_wgmma = of_subtile(index).row + kSubtileRows >= end_row;
    return ends_wgmma ? (index / kSubtilesPerWgmma + 1) * kSubtilesPerWgmma : index + 1;
  }
  __device__ static unsigned subtiles() { return kTile.wgmmas * kSubtilesPerWgmma; }
};

/// The barrier of one consumer's four warps.
__device__ __forceinline__ gpu::NamedBarrier consumer_barrier() {
  return {4 + gpu::warp_id() / 4, gpu::kWarpgroupThreads};
}

/// Prefetches a consumer's part of the residual into L2, a thread to a row, ahead of the mainloop.
template <Tile kTile>
__device__ __forceinline__ void prefetch_residual(const Matrix& residual, const GemmShape& shape,
                                                  const TransposedOrigin<kTile>& origin) {
  if (!residual) return;
#pragma unroll 1
  for (int row = origin.row + threadIdx.x % gpu::kWarpgroupThreads; row < origin.end_row;
       row += gpu::kWarpgroupThreads) {
    prefetch_columns(residual[row], origin.column, kTile.consumer_rows(), shape);
  }
}

/// The form of store_through_smem() for a transposed tile. `staging` is the warp's own buffer.
template <class Output, int N, Tile kTile>
__device__ __forceinline__ void store_through_smem(const Output& output, const Region& region,
                                                   TransposedOrigin<kTile> origin,
                                                   const Floats<N>& acc, std::byte* staging) {
  const unsigned warp = gpu::warp_id() % 4;
  const StagingTile<origin.kSubtileColumns> tile(staging - warp * kTile.staging_bytes);
#pragma unroll 1
  for (unsigned subtile = 0; subtile < origin.subtiles(); subtile = origin.after(subtile)) {
    const auto at = origin.of_subtile(subtile);
    consumer_barrier().sync();
    tile.write_transposed(0, origin.warp_column(), select_subtile<16>(acc, subtile));
    consumer_barrier().sync();
#pragma unroll 1
    for (int i = warp; i < tile.template iterations<Output::kWidth>(origin.kSubtileRows); i += 4) {
      const auto offset = tile.template lane_coord<Output::kWidth>(i);
      output(region, at.row + offset.row, at.column + offset.column, tile.read(offset));
    }
  }
}

/// The fast epilogue for 16-bit outputs, with the interface of TmaStore. A TMA box has 8 rows, so
/// that a tile of any height is whole boxes, and each warp stores one box of a subtile.
template <class Output, Tile kTile>
class TransposedTmaStore {
 public:
  using Origin = TransposedOrigin<kTile>;

  static bool suits(const GemmShape& shape, const EpilogueParams& epilogue) {
    return suits_tma_store(shape, epilogue);
  }

  static gpu::Box box(const Output&) { return {kBoxRows, Origin::kSubtileColumns}; }

  __device__ TransposedTmaStore(const gpu::TensorMap& map, const Output& output,
                                const GemmShape& shape, unsigned staging)
      : map_(map),
        output_(output),
        staging_(staging - warp_ * kTile.staging_bytes),
        epilogue_(output.epilogue, shape) {}

  __device__ __forceinline__ void prepare(const Origin& origin) {
    if constexpr (kFetchesEarly) fetch(epilogue_, origin);
  }

  /// Only the rolled loop has room for an activation, but its instructions mostly wait for each
  /// other. So a bare output, and one with only a bias or a residual, get unrolled loops.
  template <int N>
  __device__ __forceinline__ void store(const Origin& origin, const Floats<N>& acc) {
    const EpilogueParams& epilogue = output_.epilogue;
    if constexpr (!kFetchesEarly) {
      epilogue_.discard();
      fetch(epilogue_, origin);
    }
    if (epilogue.activation != Activation::kNone) {
#pragma unroll 1
      for (unsigned subtile = 0; subtile < origin.subtiles(); subtile = origin.after(subtile)) {
        const Floats<16> y = epilogue_(select_subtile<16>(acc, subtile));
        const unsigned next = origin.after(subtile);
        if (next < origin.subtiles()) fetch(epilogue_, origin.of_subtile(next));
        store_subtile(origin.of_subtile(subtile), y);
      }
    } else if (epilogue.bias || epilogue.residual) {
      store_sums(origin, acc);
    } else {
#pragma unroll
      for (unsigned subtile = 0; subtile < origin.subtiles(); ++subtile) {
        const Origin at = origin.of_subtile(subtile);
        if (at.row < at.end_row) store_subtile(at, acc.template part<16>(subtile));
      }
    }
  }

  __device__ __forceinline__ void drain() { gpu::tma_store_wait<0>(); }

 private:
  static_assert(Output::kPlain && !Output::kHasFunctor);
  static constexpr int kBoxRows = Origin::kSubtileRows / 4, kRowBytes = 2 * Origin::kSubtileColumns;
  static constexpr int kSubtileBytes = Origin::kSubtileRows * kRowBytes;
  static constexpr int kBuffers = 4 * kTile.staging_bytes / kSubtileBytes;
  static constexpr bool kFetchesEarly = !kTile.scaled;
  using T = typename Output::Half;
  using Epilogue = RegisterEpilogue<T, Origin::kSubtileRows, /*kTransposed=*/true>;

  __device__ __forceinline__ static void fetch(Epilogue& epilogue, const Origin& at) {
    if (at.row < at.end_row) epilogue.fetch(at.row, at.column + at.warp_column());
  }

  /// Adds the bias and the residual, whose loads run three subtiles ahead.
  template <int N>
  __device__ __forceinline__ void store_sums(const Origin& origin, const Floats<N>& acc) {
    constexpr unsigned kAhead = 3;
    Epilogue ahead[kAhead] = {epilogue_, epilogue_, epilogue_};
#pragma unroll
    for (unsigned i = 1; i < kAhead; ++i) fetch(ahead[i], origin.of_subtile(i));
#pragma unroll
    for (unsigned subtile = 0; subtile < origin.subtiles(); ++subtile) {
      Epilogue& epilogue = ahead[subtile % kAhead];
      const Origin at = origin.of_subtile(subtile);
      if (at.row < at.end_row) {
        store_subtile(at, epilogue.add_residual(epilogue.add_bias(acc.template part<16>(subtile))));
      }
      if (subtile + kAhead < origin.subtiles())
        fetch(epilogue, origin.of_subtile(subtile + kAhead));
    }
  }

  __device__ __forceinline__ void store_subtile(const Origin& at, const Floats<16>& y) {
    const unsigned buffer = staging_ + subtiles_stored_++ % kBuffers * kSubtileBytes;
    gpu::store_fragment_transposed(buffer, warp_ * gpu::kMmaRows,
                                   narrow_fragment<T>(output_.epilogue.out.first.dtype, y));
    gpu::tma_store_fence();
    // The barrier also tells all four warps that TMA has read the next subtile's buffer.
    gpu::tma_store_wait<kBuffers - 2>();
    barrier_.sync();
    if (!gpu::elect_one()) return;
    const int box_row = warp_ * kBoxRows;
    if (at.row + box_row < at.end_row) {
      map_.store(buffer + box_row * kRowBytes, at.row + box_row, at.column);
    }
    gpu::tma_store_commit();
  }

  const gpu::TensorMap& map_;
  const Output& output_;
  gpu::NamedBarrier barrier_ = consumer_barrier();
  unsigned warp_ = gpu::warp_uniform(gpu::warp_id() % 4);
  unsigned staging_;
  unsigned subtiles_stored_ = 0;
  Epilogue epilogue_;
};

}  // namespace spotweld::gemm
