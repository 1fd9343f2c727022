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
#include "gemm/sm90/tma_store.cuh"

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
    const bool bare = is_bare(output_);
    Epilogue epilogue(output_.epilogue, shape_);
    if (!bare) [[unlikely]]
      epilogue.fetch(row, origin.column);
    drain();
    __syncwarp();
#pragma unroll 1
    for (int group = 0; group < kTile.columns / kGroupColumns; ++group) {
      const int column = origin.column + group * kGroupColumns;
      if (column >= shape_.n) break;
      const unsigned buffer = staging_ + group * gpu::kMmaRows * kGroupColumns;
      Group y = select_subtile<kPerLane>(acc, group);
      if (!bare) [[unlikely]]
        apply_epilogue(y, epilogue, row, column);
      stage(scaled(output_.rounded(y), row, column), buffer);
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
  static constexpr int kPerLane = kGroupColumns / 2;
  using Group = Floats<kPerLane>;

  /// The loads of the bias and the residual run one subtile ahead.
  __device__ __forceinline__ void apply_epilogue(Group& y, Epilogue& epilogue, int row,
                                                 int column) const {
    constexpr int kSize = kSubtileColumns / 2;
#pragma unroll
    for (int subtile = 0; subtile < kGroupColumns / kSubtileColumns; ++subtile) {
      const auto finished = epilogue(y.template part<kSize>(subtile));
      epilogue.fetch(row, column + (subtile + 1) * kSubtileColumns);
#pragma unroll
      for (int i = 0; i < kSize; ++i) y.data[subtile * kSize + i] = finished[i];
    }
  }

  /// gpu::divide_by_block_scale() for a lane's two rows, which also stores the scales. Finding a
  /// Divisor is a long chain of instructions, so the even lanes do that for one row and the odd for
  /// the other.
  __device__ __forceinline__ Group scaled(const Group& y, int first_row, int column) const {
    const GroupQuantization& quantization = output_.quantization;
    const unsigned lane = gpu::lane_id(), half = lane % 2;
    float amax[2] = {};
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      amax[gpu::row_of(i)] = fmaxf(amax[gpu::row_of(i)], fabsf(y[i]));
    }
    float own = fmaxf(half ? amax[1] : amax[0],
                      __shfl_xor_sync(gpu::kFullMask, half ? amax[0] : amax[1], 1));
    own = fmaxf(own, __shfl_xor_sync(gpu::kFullMask, own, 2));
    const ScaleRule& rule = quantization.rule;
    const std::uint32_t scale = rule.code_for(own);
    const int row = first_row + lane / 4 + 8 * half;
    if (lane % 4 < 2 && row < shape_.m) {
      rule.type.store(quantization.scales[row], column / kGroupColumns, scale);
    }
    const Divisor divisor = Divisor::of(rule.type.decode(scale));
    const auto divisor_of = [&](int source) {
      const auto from = [&](float value) { return __shfl_sync(gpu::kFullMask, value, source, 2); };
      return Divisor{from(divisor.shift), from(divisor.significand), from(divisor.inverse)};
    };
    const Divisor divisors[] = {divisor_of(0), divisor_of(1)};
    return Group::from([&](int i) {
      return gpu::divide(Floats<1>{y[i]}, divisors[gpu::row_of(i)], quantization.reciprocal)[0];
    });
  }

  /// Writes the codes to a staging buffer.
  __device__ __forceinline__ void stage(const Group& y, unsigned buffer) const {
    const unsigned lane = gpu::lane_id();
    const unsigned first =
        buffer + gpu::swizzled<kGroupColumns>(lane / 4 * kGroupColumns + lane % 4 * 2);
    const auto write = [&](auto encode_pair) {
#pragma unroll
      for (int i = 0; i < kPerLane; i += 2) {
        // The swizzle only permutes a row's 16-byte chunks, in the same way for a lane's two rows.
        const unsigned chunk = first ^ i / 8 * 16;
        const unsigned address = chunk + i / 4 % 2 * 8 + gpu::row_of(i) * 8 * kGroupColumns;
        *static_cast<std::uint16_t*>(__cvta_shared_to_generic(address)) =
            encode_pair(y[i], y[i + 1]);
      }
    };
    if (output_.epilogue.out.first.dtype == DType::kFloat8E5M2) [[unlikely]]
      return write(gpu::encode_e5m2_pair);
    write(gpu::encode_e4m3_pair);
  }

  const gpu::TensorMap& map_;
  const Fp8GroupOutput& output_;
  const GemmShape& shape_;
  unsigned staging_;
};

}  // namespace spotweld::gemm
