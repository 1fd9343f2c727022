// How scales reach the stages of the Hopper kernel. TMA would take only one dtype and
// layout of them, so the feeder warps load them.
#pragma once

#include <cstdint>
#include <numeric>

#include "gemm/scaled_kernels.cuh"
#include "gemm/sm90/pipeline.cuh"

namespace spotweld::gemm {

/// What the feeders make of any dtype and layout of scales.
template <Tile kTile>
struct alignas(16) StageScales {
  /// Columns of a tile that no edge of the weight's blocks ever divides.
  static constexpr int kSliceColumns = std::gcd(kTile.columns, kGroupColumns);
  static constexpr int kSlices = kTile.columns / kSliceColumns;

  float slices[8];
  float rows[kTile.rows];
  float columns[kTile.columns];  ///< Only in a tile's last stage, and only if scales_columns().

  /// For each slice, those of a lane's two rows.
  using Factors = Floats<2 * kSlices>;

  __device__ __forceinline__ Factors factors(unsigned row) const {
    return Factors::from([&](int i) { return rows[row + i % 2 * 8] * slices[i / 2]; });
  }

  /// The one for a lane's sum number `index`.
  __device__ __forceinline__ static float factor_of(const Factors& factors, int index) {
    return factors[2 * index / kSliceColumns * 2 + index / 2 % 2];
  }

  /// One for each of a lane's sums.
  __device__ __forceinline__ auto column_factors() const {
    const auto* pairs = reinterpret_cast<const float2*>(columns) + gpu::lane_id() % 4;
    return Floats<kTile.columns / 2>::from([&](int i) {
      const float2 pair = pairs[i / 4 * 4];
      return i % 2 ? pair.y : pair.x;
    });
  }
};

/// A lane's way along the scales of N rows. All that does not change with K is worked out once, as
/// the feeders' instructions compete with the consumers'.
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

  /// Starts the loads of those over a column.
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
    if (type().dtype == DType::kFloat32) {
      return Floats<N>::from([&](int i) { return from_bits(codes_[i]); });
    }
    return Floats<N>::from([&](int i) { return type().decode(codes_[i]); });
  }

 private:
  __device__ ScaleType type() const { return {matrix_.scales.first.dtype}; }

  const ScaledMatrix& matrix_;
  std::int64_t offsets_[N];
  std::uint32_t codes_[N];
};

/// The memory that an operand's scales lie in. A feeder has one load in flight, which would hold up
/// a short matmul if it had to queue for memory behind the weight.
struct ScaleSpan {
  const std::byte* first = nullptr;
  unsigned packs = 0;

  /// Empty if it would crowd L2.
  static ScaleSpan of(const ScaledMatrix& matrix, std::int64_t rows, std::int64_t k, int experts) {
    constexpr std::int64_t kMaxBytes = 4 << 20;
    const Row& first = matrix.scales.first;
    std::int64_t bytes = 0;
    for (const std::int64_t reach :
         {matrix.block_rows(rows - 1).quotient * matrix.scales.stride_bytes,
          matrix.block_columns(k - 1).quotient * first.step * size_of(first.dtype),
          (experts - 1) * matrix.expert_scale_bytes}) {
      if (reach < 0 || reach > kMaxBytes) return {};
      bytes += reach;
    }
    const int skipped = -reinterpret_cast<std::uintptr_t>(first.data) % gpu::kPackBytes;
    return {first.data + skipped, static_cast<unsigned>((bytes - skipped) / gpu::kPackBytes)};
  }

  /// One thread of each block asks L2 for a share.
  __device__ __forceinline__ void prefetch() const {
    const unsigned share = ceil_div(packs, gridDim.x * gridDim.y);
    const unsigned start = (blockIdx.x * gridDim.y + blockIdx.y) * share;
    if (start >= packs) return;
    gpu::prefetch_l2(first + start * gpu::kPackBytes, min(share, packs - start) * gpu::kPackBytes);
  }
};

/// All the work of a feeder.
struct ScaleFeed {
  ScaledMatrix a, b;
  ScaleSpan spans[2];
  int last_row, last_column;

  static ScaleFeed of(const ScaledParams& p) {
    const auto [m, n, k] = p.shape;
    return {p.a,
            p.b,
            {ScaleSpan::of(p.a, m, k, 1), ScaleSpan::of(p.b, n, k, std::max(p.groups.experts, 1))},
            static_cast<int>(m - 1),
            static_cast<int>(n - 1)};
  }

  /// A lane has every 32nd row, and one of the slices. Its loads are under way while it waits for
  /// the stage. Rows and columns past the operands repeat the last ones.
  template <Tile kTile>
  __device__ __forceinline__ void operator()(Pipeline<kTile>& pipeline, unsigned feeder) const {
    using Scales = StageScales<kTile>;
    constexpr int kRowsEach = kTile.rows / gpu::kWarpSize;
    constexpr int kColumnsEach = kTile.columns / gpu::kWarpSize;
    const int lane = gpu::lane_id();
    const int slice = min(lane, Scales::kSlices - 1);
    const ClusterCoord& seat = pipeline.seat();
    Schedule<kTile> jobs = pipeline.schedule();
    pipeline.advance(feeder);
    if (feeder < 2 && lane == 0) spans[feeder].prefetch();
    gpu::pdl_wait();

    int step = feeder;
    WorkTile job;
    for (unsigned position = blockIdx.x; jobs.find(position, job); position += gridDim.x) {
      if (job.expert < 0) continue;
      const auto column_at = [&](int offset) { return min(job.column + offset, last_column); };
      ScaleReader<kRowsEach> rows(a, 0,
                                  [&](int i) { return min(job.row + 32 * i + lane, last_row); });
      ScaleReader<1> slices(b, job.expert,
                            [&](int) { return column_at(slice * Scales::kSliceColumns); });
      const auto write_rows = [&](Scales& scales) {
        const auto values = rows.fetched();
#pragma unroll
        for (int i = 0; i < kRowsEach; ++i) scales.rows[32 * i + lane] = values[i];
      };
      const auto depth = [&] { return (seat.first_step + step) * kStepBytes; };
#pragma unroll 1
      for (; step < seat.steps - scales_columns(b); step += kScaleLoaderWarps) {
        rows.fetch(depth());
        slices.fetch(depth());
        pipeline.template feed<Scales>([&](Scales& scales) {
          write_rows(scales);
          const float of_slice = scales_columns(b) ? 1 : slices.fetched()[0];
          if (lane == slice) scales.slices[slice] = of_slice;
        });
      }
      if (step < seat.steps) {
        rows.fetch(depth());
        std::uint32_t codes[kColumnsEach];
#pragma unroll
        for (int i = 0; i < kColumnsEach; ++i) {
          codes[i] = b.scale_code(b.scales_of(column_at(32 * i + lane), job.expert), 0);
        }
        pipeline.template feed<Scales>([&](Scales& scales) {
          write_rows(scales);
          if (lane == slice) scales.slices[slice] = 1;
#pragma unroll
          for (int i = 0; i < kColumnsEach; ++i)
            scales.columns[32 * i + lane] = b.scale_of(codes[i]);
        });
        step += kScaleLoaderWarps;
      }
      step -= seat.steps;
    }
  }
};

}  // namespace spotweld::gemm
