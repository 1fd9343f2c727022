// out = epilogue(a @ b^T) for up to 16 rows of E4M3 codes with scales, on any GPU. skinny.cuh
// describes the method.
//
// The codes are converted to float16, which is exact, for mma.sync. A chunk is two k-tiles of 128
// columns, and a row has one scale in each. A k-tile's FP32 partial accumulator is scaled and added
// to the total. Each lane loads one scale of each operand for a chunk, and shuffles pass it to the
// lanes that need it.
#pragma once

#include <cstdint>

#include "gemm/epilogue/staging_tile.cuh"
#include "gemm/scaled_kernels.cuh"
#include "gemm/skinny/skinny.cuh"
#include "gpu/fp8_halves.cuh"
#include "gpu/sm90/cluster.cuh"

namespace spotweld::gemm {

template <class Output>
struct ScaledSkinnyParams {
  GemmShape shape;
  ScaledMatrix a, b;
  int columns;  ///< Of each CTA.
  std::int64_t aligned_bytes;
  SkinnyPrefetch prefetch;
  Output output;
};

/// Loads a lane's two scales for a chunk: those of row `lane % 16` of `a`, and of the part's rows
/// of `b`, in k-tile `lane / 16`.
class LaneScales {
 public:
  struct Pair {
    float a, b;
  };

  __device__ __forceinline__ LaneScales(const SkinnyPart& part, const ScaledMatrix& a,
                                        const ScaledMatrix& b)
      : a_(a),
        b_(b),
        a_row_(locate(a, 0, part.shape.m)),
        b_row_(locate(b, part.first_column, part.shape.n)),
        last_column_(part.shape.k - 1) {}

  __device__ __forceinline__ Pair load(std::uint32_t chunk) const {
    __builtin_assume(__isGlobal(a_row_.data) && __isGlobal(b_row_.data));
    const std::uint32_t column = min(chunk + gpu::lane_id() / 16 * kTileKBytes, last_column_);
    // The usual dtype takes one branch, and skips those of each load and each conversion.
    if (a_row_.dtype == DType::kFloat32 && b_row_.dtype == DType::kFloat32) {
      return {a_row_.as<float>()[a_.block_columns(column).quotient * a_row_.step],
              b_row_.as<float>()[b_.block_columns(column).quotient * b_row_.step]};
    }
    const std::uint32_t a = a_.scale_code(a_row_, column), b = b_.scale_code(b_row_, column);
    return {a_.scale_of(a), b_.scale_of(b)};
  }

 private:
  __device__ __forceinline__ static Row locate(const ScaledMatrix& operand, std::int64_t first_row,
                                               std::int64_t end_row) {
    Row row = operand.scales_of(min(first_row + gpu::lane_id() % 16, end_row - 1));
    row.data = static_cast<std::byte*>(gpu::materialize(row.data));
    return row;
  }

  const ScaledMatrix &a_, &b_;
  Row a_row_, b_row_;
  std::uint32_t last_column_;
};

/// One warp's share of the transposed product, b @ a^T. With the weight as the left operand, 8 rows
/// of `a` take half the MMAs of 16.
template <int kNTiles, int kMTiles>
class ScaledWarpProduct {
 public:
  using Packs = Slice<kNTiles, kMTiles>;

  /// Adds k-tile 0 or 1 of a chunk, which is two slices.
  __device__ __forceinline__ void add_k_tile(int k_tile, const Packs& first, const Packs& second,
                                             LaneScales::Pair scales) {
    float partial[kMTiles][4] = {};
    mma_slice(first, partial);
    mma_slice(second, partial);
    const auto scale_of_row = [k_tile](float scale, unsigned row) {
      return __shfl_sync(gpu::kFullMask, scale, 16 * k_tile + row);
    };
    const auto a =
        Floats<2 * kMTiles>::from([&](int i) { return scale_of_row(scales.a, row_of(i)); });
    const auto b =
        Floats<kNTiles>::from([&](int j) { return scale_of_row(scales.b, column_of(j)); });
    for_each_element([&](int i, int j) {
      acc_[i][j] = fmaf(partial[i / 2][2 * j + i % 2], a[i] * b[j], acc_[i][j]);
    });
  }

  __device__ __forceinline__ void store(WarpPartials& partials) const {
    for_each_element([&](int i, int j) { partials[row_of(i)][column_of(j)] = acc_[i][j]; });
  }

 private:
  /// A lane has two rows in each tile of `a`, and one column in each tile of `b`.
  __device__ static unsigned row_of(int i) { return i / 2 * 8 + gpu::lane_id() % 4 * 2 + i % 2; }
  __device__ static unsigned column_of(int j) { return j * 8 + gpu::lane_id() / 4; }

  template <class Visit>
  __device__ __forceinline__ static void for_each_element(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kMTiles * kNTiles; ++i) visit(i / kNTiles, i % kNTiles);
  }

  __device__ __forceinline__ static void mma_slice(const Packs& slice,
                                                   float (&partial)[kMTiles][4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto halves = [i](const uint4& pack) { return gpu::e4m3_as_halves((&pack.x)[i]); };
      const uint2 upper = halves(slice.weights[0]);
      const uint2 lower = kNTiles == 2 ? halves(slice.weights[kNTiles - 1]) : uint2{};
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
        gpu::mma_halves(partial[m_tile], upper, lower, halves(slice.x[m_tile]));
      }
    }
  }

  float acc_[2 * kMTiles][kNTiles] = {};
};

/// Runs one warp's chunks of K, and leaves its partials.
template <int kNTiles, int kMTiles, class Output>
__device__ __forceinline__ void scaled_skinny_mainloop(const ScaledSkinnyParams<Output>& p,
                                                       const SkinnyPart& part) {
  const LaneRows<std::uint8_t, kNTiles, kMTiles> rows(part, p.a.codes, p.b.codes);
  const LaneScales lane_scales(part, p.a, p.b);
  p.prefetch.wait(part.shape, p.b.codes, part.first_column);

  ScaledWarpProduct<kNTiles, kMTiles> product;
  const std::int64_t k = p.shape.k;
  const std::uint32_t stride = gpu::warps_in_cta() * kSkinnyChunkBytes;
  std::uint32_t chunk = gpu::warp_id() * kSkinnyChunkBytes;
#pragma unroll 1
  for (; chunk < p.aligned_bytes; chunk += stride) {
    Slice<kNTiles, kMTiles> slices[kSlices];
#pragma unroll
    for (int i = 0; i < kSlices; ++i) slices[i] = rows.aligned_slice(chunk, i);
    const auto scales = lane_scales.load(chunk);
#pragma unroll
    for (int k_tile = 0; k_tile < 2; ++k_tile) {
      product.add_k_tile(k_tile, slices[2 * k_tile], slices[2 * k_tile + 1], scales);
    }
  }
  for (; chunk < k; chunk += stride) {
    const auto scales = lane_scales.load(chunk);
#pragma unroll 1
    for (int k_tile = 0; k_tile < 2 && chunk + k_tile * kTileKBytes < k; ++k_tile) {
      product.add_k_tile(k_tile, rows.any_slice(chunk, 2 * k_tile, k),
                         rows.any_slice(chunk, 2 * k_tile + 1, k), scales);
    }
  }
  product.store(partials_of(gpu::warp_id()));
}

template <int kNTiles, class Output>
__global__ void __launch_bounds__(kSkinnyWarps* gpu::kWarpSize, 1)
    scaled_skinny_kernel(const __grid_constant__ ScaledSkinnyParams<Output> p) {
  const SkinnyPart part(p.shape, std::int64_t{blockIdx.x} * p.columns, p.columns);
  gpu::pdl_launch_dependents();
  p.prefetch.start(part.shape, p.a.codes, p.b.codes, part.first_column);
  // Converting 16 rows of x costs as much as converting the weight.
  if (p.shape.m <= 8) {
    scaled_skinny_mainloop<kNTiles, 1>(p, part);
  } else {
    scaled_skinny_mainloop<kNTiles, 2>(p, part);
  }
  reduce_warps<kNTiles>(p.shape.m, [&](unsigned row, unsigned column, float total) {
    p.output({0, p.shape.m, part.shape.n}, row, part.first_column + column, Floats<1>{total});
  });
}

/// The kernel for a quantized output, which needs 128 columns of a row together for their amax. The
/// 8 CTAs of a cluster compute 16 columns each, and read each other's through distributed smem.
/// Without clusters, one CTA computes them all in a loop.
template <class Output>
__global__ void __launch_bounds__(kSkinnyWarps* gpu::kWarpSize, 1)
    wide_skinny_kernel(const __grid_constant__ ScaledSkinnyParams<Output> p) {
  constexpr int kWidth = Output::kWidth, kCtaColumns = SkinnyPlan::kMaxColumns;
  using Staging = StagingTile<kWidth>;
  __shared__ float totals[kMaxSkinnyRows][kWidth];
  const std::int64_t first_column = std::int64_t{blockIdx.x} * kWidth;
  gpu::pdl_launch_dependents();
  p.prefetch.start(p.shape, p.a.codes, p.b.codes, first_column + blockIdx.y * kCtaColumns);
#pragma unroll 1
  for (unsigned offset = blockIdx.y * kCtaColumns; offset < kWidth;
       offset += gridDim.y * kCtaColumns) {
    scaled_skinny_mainloop<2, 2>(p, {p.shape, first_column + offset, kCtaColumns});
    reduce_warps<2>(p.shape.m, [&](unsigned row, unsigned column, float total) {
      totals[row][offset + column] = total;
    });
    gpu::cluster_sync();
  }

  for (int iteration = gpu::warp_id() * gridDim.y + blockIdx.y;
       iteration < Staging::template iterations<kWidth>(p.shape.m);
       iteration += gpu::warps_in_cta() * gridDim.y) {
    const auto at = Staging::template lane_coord<kWidth>(iteration);
    float& local = totals[min(at.row, static_cast<unsigned>(p.shape.m - 1))][at.column];
    const float* values =
        gridDim.y == 1 ? &local : &gpu::map_shared_rank(local, at.column / kCtaColumns);
    p.output({0, p.shape.m, p.shape.n}, at.row, first_column + at.column,
             Floats<8>::from([&](int i) { return values[i]; }));
  }
  // Other CTAs may still be reading `totals`. Their loads end before the shuffles of the amax.
  if (gridDim.y > 1) gpu::cluster_sync();
}

template <class Output>
void scaled_skinny(const ScaledParams& p, const Output& output, const gpu::Queue& queue) {
  SkinnyPlan plan = plan_skinny(p.shape.n, p.shape.k, 1, Hardware::of(queue));
  if constexpr (!Output::kPlain) plan.columns = SkinnyPlan::kMaxColumns;
  const std::int64_t aligned = aligned_bytes(
      p.shape.k, p.a.codes.aligned_to(gpu::kPackBytes) && p.b.codes.aligned_to(gpu::kPackBytes));
  ScaledSkinnyParams<Output> params{p.shape,         p.a,   p.b, plan.columns, aligned,
                                    {plan, aligned}, output};
  if constexpr (Output::kPlain) {
    const std::int64_t ctas = ceil_div(p.shape.n, plan.columns);
    params.prefetch = SkinnyPrefetch::paced(plan, aligned, ctas, Hardware::of(queue));
    gpu::launch(
        plan.n_tiles() == 1 ? scaled_skinny_kernel<1, Output> : scaled_skinny_kernel<2, Output>,
        skinny_launch(plan, ctas), queue, params);
  } else {
    constexpr int kClusterSize = Output::kWidth / SkinnyPlan::kMaxColumns;
    const dim3 grid(ceil_div(p.shape.n, Output::kWidth),
                    queue.max_cluster_size() >= kClusterSize ? kClusterSize : 1);
    gpu::launch(wide_skinny_kernel<Output>, skinny_launch(plan, grid), queue, params);
  }
}

}  // namespace spotweld::gemm
