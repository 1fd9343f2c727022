// A Hopper consumer's quantized output, made in registers and written by TMA.
//
// A warp takes 16 rows by one group at a time. Each row of those lies in four neighbouring lanes,
// so its maximum takes two shuffles. The bytes are those that QuantizedGroups makes.
#pragma once

#include <cstdint>

#include "gemm/epilogue/quantized_output.cuh"
#include "gemm/epilogue/register_epilogue.cuh"
#include "gemm/sm90/output.cuh"

namespace spotweld::gemm {

/// It has the members of BoxWriter.
template <Tile kTile>
class GroupWriter {
 public:
  /// The output is aligned, and has whole groups.
  static bool suits(const GemmShape& shape, const EpilogueParams& epilogue) {
    return shape.n % kGroupColumns == 0 && gpu::suits_tma(epilogue.out, shape.m, shape.n) &&
           suits_strip_epilogue(epilogue);
  }

  static gpu::Box box(const QuantizedGroups&) { return {gpu::kMmaRows, kGroupColumns}; }

  __device__ GroupWriter(const gpu::TensorMap& map, const QuantizedGroups& output,
                         const GemmShape& shape, unsigned staging)
      : map_(map), output_(output), shape_(shape), staging_(staging) {}

  __device__ __forceinline__ void prepare(const TileOrigin<kTile>&) {}

  __device__ __forceinline__ void write(const TileOrigin<kTile>& origin,
                                        const TileSums<kTile>& sums) {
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
      Group y = pick<kGroupColumns / 2>(sums, group);
      finish(y, epilogue, row, column);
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
  static constexpr int kStripColumns = 32;
  using Epilogue = StripEpilogue<EitherHalf, kStripColumns>;
  using Group = Floats<kGroupColumns / 2>;

  /// Makes the values that a plain output would hold. A strip's loads are a strip ahead.
  __device__ __forceinline__ void finish(Group& y, Epilogue& epilogue, int row, int column) const {
    constexpr int kEach = kStripColumns / 2;
#pragma unroll
    for (int strip = 0; strip < kGroupColumns / kStripColumns; ++strip) {
      const auto finished = epilogue(y.template part<kEach>(strip));
      epilogue.fetch(row, column + (strip + 1) * kStripColumns);
      const auto rounded = output_.rounded(finished);
#pragma unroll
      for (int i = 0; i < kEach; ++i) y.data[strip * kEach + i] = rounded[i];
    }
  }

  /// The lane's upper or lower row: its scale goes to memory, and its codes to `buffer`.
  __device__ __forceinline__ void quantize(const Group& y, int half, int first_row, int column,
                                           unsigned buffer) const {
    const unsigned lane = gpu::lane_id(), line = lane / 4 + 8 * half;
    const auto values =
        Floats<kGroupColumns / 4>::from([&](int i) { return y[i / 2 * 4 + 2 * half + i % 2]; });
    const bool keeps_scale = lane % 4 == 0 && first_row + line < shape_.m;
    const auto scaled = output_.scaled(values, 4, first_row + line, column, keeps_scale);
    const auto stage = [&](auto encode_pair) {
#pragma unroll
      for (int i = 0; i < kGroupColumns / 8; ++i) {
        const unsigned offset = line * kGroupColumns + 8 * i + lane % 4 * 2;
        *static_cast<std::uint16_t*>(
            __cvta_shared_to_generic(buffer + gpu::swizzled<kGroupColumns>(offset))) =
            encode_pair(scaled[2 * i], scaled[2 * i + 1]);
      }
    };
    if (output_.epilogue.out.first.dtype == DType::kFloat8E5M2) return stage(gpu::encode_e5m2_pair);
    stage(gpu::encode_e4m3_pair);
  }

  const gpu::TensorMap& map_;
  const QuantizedGroups& output_;
  const GemmShape& shape_;
  unsigned staging_;
};

}  // namespace spotweld::gemm
