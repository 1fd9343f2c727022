// The scale-loader warps of the Hopper FP8 matmul.
//
// Scales come in several dtypes and in any layout, and TMA could take only one of those. So three
// warps load them with ordinary loads, convert them to FP32, and write them to the pipeline's
// stages. Each warp takes every third k-tile. They compete with the consumers for issue slots, so
// the usual FP32 scales have a short loop of their own.
#pragma once

#include <climits>
#include <cstdint>
#include <optional>

#include "gemm/scaled_kernels.cuh"
#include "gemm/sm90/operand_pipeline.cuh"
#include "gemm/sm90/stage_scales.cuh"

namespace spotweld::gemm {

/// Reads the scales of N rows, one k-tile after another. It computes the rows' addresses once.
template <int N>
class ScaleReader {
 public:
  template <class RowOf>
  __device__ __forceinline__ ScaleReader(const ScaledMatrix& matrix, int expert, RowOf row_of)
      : matrix_(matrix) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      offsets_[i] = matrix.scales_of(row_of(i), expert).data - matrix.scales.first.data;
    }
  }

  /// Loads the FP32 scales that lie `bytes` after each row's first.
  __device__ __forceinline__ Floats<N> load_float32(unsigned bytes) const {
    const std::byte* first = matrix_.scales.first.data + bytes;
    return Floats<N>::from(
        [&](int i) { return *reinterpret_cast<const float*>(first + offsets_[i]); });
  }

  /// Issues the loads of the scales that cover `column`. Nothing waits for them until fetched().
  __device__ __forceinline__ void fetch(std::uint32_t column) {
    const std::uint32_t block = matrix_.block_columns(column).quotient;
    type().at(matrix_.scales.first, block, [&]<class Code>(const Code* first) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        codes_[i] =
            *reinterpret_cast<const Code*>(reinterpret_cast<const char*>(first) + offsets_[i]);
      }
    });
  }

  __device__ __forceinline__ Floats<N> fetched() const {
    return Floats<N>::from([&](int i) { return type().decode(codes_[i]); });
  }

 private:
  __device__ ScaleType type() const { return {matrix_.scales.first.dtype}; }

  const ScaledMatrix& matrix_;
  std::int64_t offsets_[N];
  std::uint32_t codes_[N];
};

/// The bytes from the scale of one k-tile to that of the next. It is nothing unless the scales are
/// FP32 and evenly spaced, and those of one row span less than 4 GB.
inline std::optional<unsigned> scale_step_bytes(const ScaledMatrix& matrix, std::int64_t k) {
  const Row& scales = matrix.scales.first;
  const std::int64_t width = matrix.block_columns.divisor(), bytes = scales.step * sizeof(float);
  if (scales.dtype != DType::kFloat32) return std::nullopt;
  if (width >= k) return 0;
  if (width != kTileKBytes || bytes < 0 || bytes > UINT_MAX / ceil_div(k, width))
    return std::nullopt;
  return bytes;
}

/// The memory that holds an operand's scales, to be prefetched into L2. A scale loader has only one
/// k-tile's loads in flight, and would stall a short matmul if they queued behind the weight.
struct ScaleRange {
  const std::byte* first = nullptr;
  unsigned packs = 0;

  /// Returns an empty range if the scales would take too much of L2, or have a negative stride.
  static ScaleRange of(const ScaledMatrix& matrix, std::int64_t rows, std::int64_t k, int experts) {
    constexpr std::int64_t kMaxBytes = 4 << 20;
    const Row& first = matrix.scales.first;
    std::int64_t bytes = 0;
    for (const std::int64_t extent :
         {matrix.block_rows(rows - 1).quotient * matrix.scales.stride_bytes,
          matrix.block_columns(k - 1).quotient * first.step * size_of(first.dtype),
          (experts - 1) * matrix.expert_scale_bytes}) {
      if (extent < 0 || extent > kMaxBytes) return {};
      bytes += extent;
    }
    const int skipped = -reinterpret_cast<std::uintptr_t>(first.data) % gpu::kPackBytes;
    return {first.data + skipped, static_cast<unsigned>((bytes - skipped) / gpu::kPackBytes)};
  }

  /// One thread of each CTA calls this, and prefetches an equal share.
  __device__ __forceinline__ void prefetch() const {
    const unsigned share = ceil_div(packs, gridDim.x * gridDim.y);
    const unsigned start = (blockIdx.x * gridDim.y + blockIdx.y) * share;
    if (start >= packs) return;
    gpu::prefetch_l2(first + start * gpu::kPackBytes, min(share, packs - start) * gpu::kPackBytes);
  }
};

/// The body of a scale-loader warp.
struct ScaleLoader {
  ScaledMatrix a, b;
  ScaleRange ranges[2];
  int last_row, last_column;
  bool has_steps;  ///< Both operands have a scale_step_bytes().
  unsigned a_step_bytes, b_step_bytes;

  static ScaleLoader of(const ScaledParams& p) {
    const auto [m, n, k] = p.shape;
    const auto a_step = scale_step_bytes(p.a, k), b_step = scale_step_bytes(p.b, k);
    return {
        p.a,
        p.b,
        {ScaleRange::of(p.a, m, k, 1), ScaleRange::of(p.b, n, k, std::max(p.groups.experts, 1))},
        static_cast<int>(m - 1),
        static_cast<int>(n - 1),
        a_step && b_step,
        a_step.value_or(0),
        b_step.value_or(0)};
  }

  /// A lane loads the scale of every 32nd row, and of one slice. It issues those loads before it
  /// waits for the stage. Rows and columns past the operands repeat the last ones.
  template <Tile kTile>
  __device__ __forceinline__ void operator()(OperandPipeline<kTile>& pipeline,
                                             unsigned loader) const {
    using Scales = StageScales<kTile>;
    constexpr int kRowsPerLane = kTile.rows / gpu::kWarpSize;
    constexpr int kColumnsPerLane = kTile.columns / gpu::kWarpSize;
    const int lane = gpu::lane_id();
    const int slice = min(lane, Scales::kSlices - 1);
    const ClusterCoord& coord = pipeline.coord();
    TileScheduler<kTile> scheduler = pipeline.scheduler();
    pipeline.advance(loader);
    if (loader < 2 && lane == 0) ranges[loader].prefetch();
    if (kTile.grouped) pipeline.start();

    int k_tile = loader;
    WorkTile work;
    for (unsigned work_id = blockIdx.x; scheduler.follow(work_id, work); work_id += gridDim.x) {
      if (work.expert < 0) continue;
      const auto column_at = [&](int offset) {
        // The right half of a gated tile is from the second half of the weight.
        constexpr int kHalf = kTile.columns / 2;
        if (kTile.gated && offset >= kHalf) offset += (last_column + 1) / 2 - kHalf;
        return min(work.column + offset, last_column);
      };
      ScaleReader<kRowsPerLane> rows(
          a, 0, [&](int i) { return min(work.row + 32 * i + lane, last_row); });
      ScaleReader<1> slices(b, work.expert,
                            [&](int) { return column_at(slice * Scales::kSliceColumns); });
      if (!kTile.grouped && work_id == blockIdx.x) pipeline.start();
      const auto k_offset = [&] { return (coord.first_k_tile + k_tile) * kTileKBytes; };
      const int plain_k_tiles = coord.k_tiles - has_column_scales(b);
#pragma unroll 1
      for (; has_steps && k_tile < plain_k_tiles; k_tile += kScaleLoaderWarps) {
        const unsigned index = coord.first_k_tile + k_tile;
        const auto row_scales = rows.load_float32(index * a_step_bytes);
        const float slice_scale = slices.load_float32(index * b_step_bytes)[0];
        pipeline.template produce_scales<Scales>([&](Scales& scales) {
          scales.write(row_scales, has_column_scales(b) ? 1 : slice_scale);
        });
      }
#pragma unroll 1
      for (; k_tile < plain_k_tiles; k_tile += kScaleLoaderWarps) {
        rows.fetch(k_offset());
        slices.fetch(k_offset());
        pipeline.template produce_scales<Scales>([&](Scales& scales) {
          scales.write(rows.fetched(), has_column_scales(b) ? 1 : slices.fetched()[0]);
        });
      }
      // The last k-tile also carries the column scales.
      if (k_tile < coord.k_tiles) {
        rows.fetch(k_offset());
        std::uint32_t codes[kColumnsPerLane];
#pragma unroll
        for (int i = 0; i < kColumnsPerLane; ++i) {
          codes[i] = b.scale_code(b.scales_of(column_at(32 * i + lane), work.expert), 0);
        }
        pipeline.template produce_scales<Scales>([&](Scales& scales) {
          scales.write(rows.fetched(), 1);
#pragma unroll
          for (int i = 0; i < kColumnsPerLane; ++i)
            scales.columns[32 * i + lane] = b.scale_of(codes[i]);
        });
        k_tile += kScaleLoaderWarps;
      }
      k_tile -= coord.k_tiles;  // The rotation of the three warps runs on into the next work tile.
    }
  }
};

}  // namespace spotweld::gemm
