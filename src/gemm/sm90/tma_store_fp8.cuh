// The Hopper matmul's fast epilogue for outputs that are quantized to FP8 in groups of 128 columns.
//
// A warp takes 16 rows of one group at a time, in the accumulator's own layout. Four neighbouring
// lanes hold each row, so its amax takes two shuffles. The scales go straight to global memory, and
// the codes through the staging buffer and TMA. The bytes are the same as Fp8GroupOutput's.
#pragma once

#include <cstdint>

#include "gemm/epilogue/quantized_output.cuh"
#include "gemm/epilogue/register_epilogue.cuh"
#include "gemm/scaled_kernels.cuh"
#include "gemm/sm90/output.cuh"

namespace spotweld::gemm {

/// One consumer warp's stores. It has the same interface as TmaStore.
template <Tile kTile>
class TmaStoreFp8 {
 public:
  static bool suits(const GemmShape& shape, const EpilogueParams& epilogue) {
    return suits_tma_store_fp8(shape, epilogue);
  }

  static gpu::Box box(const Fp8GroupOutput&) { return {gpu::kMmaRows, kGroupColumns}; }

  __device__ TmaStoreFp8(const gpu::TensorMap& map, const Fp8GroupOutput& output,
                         const GemmShape& shape, unsigned staging)
      : map_(map), output_(output), shape_(shape), staging_(staging) {}

  __device__ __forceinline__ void prepare(const TileOrigin<kTile>&) {}

  __device__ __forceinline__ void store(const TileOrigin<kTile>& origin,
                                        const TileAcc<kTile>& acc) {
    const int row = origin.row;
    Epilogue epilogue(output_.epilogue, shape_);
    epilogue.fetch(row, origin.column);
    drain();
    __syncwarp();
#pragma unroll 1
    for (int group = 0; group < kTile.columns / kGroupColumns; ++group) {
      const int column = origin.column + group * kGroupColumns;
      if (column >= shape_.n) break;
      const unsigned buffer = staging_ + group * gpu::kMmaRows * kGroupColumns;
      Group y = select_subtile<kGroupColumns / 2>(acc, group);
      apply_epilogue(y, epilogue, row, column);
      quantize(y, 0, row, column, buffer);
      quantize(y, 1, row, column, buffer);
      gpu::tma_store_fence();
      __syncwarp();
      if (gpu::elect_one()) {
        map_.store(buffer, row, column);
        gpu::tma_store_commit();
      }
    }
  }

  __device__ __forceinline__ void drain() { gpu::tma_store_wait<0>(); }

 private:
  static_assert(kTile.columns % kGroupColumns == 0 && !kTile.ping_pong &&
                kTile.staging_bytes >= gpu::kMmaRows * kTile.columns);
  static constexpr int kSubtileColumns = 32;
  using Epilogue = RegisterEpilogue<EitherHalf, kSubtileColumns>;
  using Group = Floats<kGroupColumns / 2>;

  /// Turns `y` into the rounded values that a plain output would hold. The loads of the bias and
  /// the residual run one subtile ahead.
  __device__ __forceinline__ void apply_epilogue(Group& y, Epilogue& epilogue, int row,
                                                 int column) const {
    constexpr int kPerLane = kSubtileColumns / 2;
#pragma unroll
    for (int subtile = 0; subtile < kGroupColumns / kSubtileColumns; ++subtile) {
      const auto finished = epilogue(y.template part<kPerLane>(subtile));
      epilogue.fetch(row, column + (subtile + 1) * kSubtileColumns);
      const auto rounded = output_.rounded(finished);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) y.data[subtile * kPerLane + i] = rounded[i];
    }
  }

  /// Quantizes the first or the second of a lane's two rows, as `half` says.
  __device__ __forceinline__ void quantize(const Group& y, int half, int first_row, int column,
                                           unsigned buffer) const {
    const unsigned lane = gpu::lane_id(), box_row = lane / 4 + 8 * half;
    const auto values =
        Floats<kGroupColumns / 4>::from([&](int i) { return y[i / 2 * 4 + 2 * half + i % 2]; });
    const bool stores_scale = lane % 4 == 0 && first_row + box_row < shape_.m;
    const auto scaled = output_.scaled(values, 4, first_row + box_row, column, stores_scale);
    const auto stage = [&](auto encode_pair) {
#pragma unroll
      for (int i = 0; i < kGroupColumns / 8; ++i) {
        const unsigned offset = box_row * kGroupColumns + 8 * i + lane % 4 * 2;
        *static_cast<std::uint16_t*>(
            __cvta_shared_to_generic(buffer + gpu::swizzled<kGroupColumns>(offset))) =
            encode_pair(scaled[2 * i], scaled[2 * i + 1]);
      }
    };
    if (output_.epilogue.out.first.dtype == DType::kFloat8E5M2) return stage(gpu::encode_e5m2_pair);
    stage(gpu::encode_e4m3_pair);
  }

  const gpu::TensorMap& map_;
  const Fp8GroupOutput& output_;
  const GemmShape& shape_;
  unsigned staging_;
};

}  // namespace spotweld::gemm
