// out = epilogue(x @ weight^T) for up to 16 rows of x, at the speed of reading the weight.
//
// A block has one or two groups of 8 weight rows. Its warps take turns at spans of K, which go from
// memory straight into the operands of mma: the order of K within a span is free, as long as x and
// the weight agree on it. Then the warps' sums are added in their order.
//
// Each row of x is a row of the same mma, and only the number of warps decides what is added to
// what. So a row's bits depend neither on the other rows nor on how anything is aligned.
#include "gemm/epilogue.cuh"
#include "gemm/linear_kernels.hpp"
#include "gpu/access.cuh"
#include "gpu/launch.cuh"

namespace spotweld::gemm {
namespace {

using namespace gpu;

/// Four lanes share a row, with a pack each.
constexpr int kSliceColumns = 32;
constexpr int kSlices = kSkinnySpan / kSliceColumns;

/// For up to two groups, with padding against bank conflicts.
using WarpSums = float[kMmaRows][3 * kMmaColumns];

struct Params : SkinnyParams {
  std::int64_t packed_columns;  ///< Whole spans that need no test, or none if a row is misaligned.
  int prefetched_rows;
};

/// A lane's packs of a slice of K.
template <int kGroups>
struct Slice {
  uint4 weights[kGroups];
  uint4 upper, lower;

  template <class T>
  __device__ __forceinline__ void add_to(float (&sums)[kGroups][4]) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const uint4& w = weights[group];
      mma<T>(sums[group], {upper.x, lower.x, upper.y, lower.y}, {w.x, w.y});
      mma<T>(sums[group], {upper.z, lower.z, upper.w, lower.w}, {w.z, w.w});
    }
  }
};

template <class T, class Layout>
__device__ __forceinline__ void prefetch_row(const Layout& matrix, std::int64_t row,
                                             std::int64_t rows, std::int64_t columns) {
  constexpr std::int64_t kMaxColumns = 16384;  // More would be evicted before their turn.
  if (row >= rows || columns == 0) return;
  prefetch_l2(matrix[row].data, min(columns, kMaxColumns) * sizeof(T));
}

/// The register limits are those that plan_skinny() counts on.
template <class T, int kGroups>
__global__ void __launch_bounds__(skinny_resident_warps(kGroups) * kWarpSize, 1)
    skinny_kernel(const __grid_constant__ Params p) {
  constexpr int kRows = kGroups * kMmaColumns;
  extern __shared__ WarpSums partial[];

  const auto [m, n, k] = p.shape;
  const std::int64_t first = std::int64_t{blockIdx.x} * kRows;
  release_successor();
  if (threadIdx.x < p.prefetched_rows) {
    prefetch_row<T>(p.weight, first + threadIdx.x, n, p.packed_columns);
  }
  if (threadIdx.x == kWarpSize - 1) prefetch_row<T>(p.x, blockIdx.x, m, p.packed_columns);

  // Lanes past the last row of an operand repeat that row, and their sums are dropped.
  const std::int64_t row = this_lane() / 4;
  const Row upper = p.x[min(row, m - 1)];
  const Row lower = p.x[min(row + 8, m - 1)];
  Row weights[kGroups];
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    weights[group] = p.weight[min(first + group * kMmaColumns + row, n - 1)];
  }
  wait_for_predecessor();

  float sums[kGroups][4] = {};
  const int in_slice = this_lane() % 4 * kPackSize<T>;
  const int stride = warps_in_block() * kSkinnySpan;
  std::int64_t span = this_warp() * kSkinnySpan;
#pragma unroll 1
  for (; span < p.packed_columns; span += stride) {
    Slice<kGroups> slices[kSlices];
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      const std::int64_t column = span + in_slice + i * kSliceColumns;
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        slices[i].weights[group] = load_streamed(weights[group].template as<T>() + column);
      }
      slices[i].upper = *reinterpret_cast<const uint4*>(upper.as<T>() + column);
      slices[i].lower = *reinterpret_cast<const uint4*>(lower.as<T>() + column);
    }
#pragma unroll
    for (const auto& slice : slices) slice.template add_to<T>(sums);
  }
  for (; span < k; span += stride) {
#pragma unroll 1
    for (int i = 0; i < kSlices; ++i) {
      const AnyPack<T> where(span + in_slice + i * kSliceColumns, k);
      Slice<kGroups> slice{.upper = load_pack<T>(upper, where).bits,
                           .lower = load_pack<T>(lower, where).bits};
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        slice.weights[group] = load_pack<T>(weights[group], where).bits;
      }
      slice.template add_to<T>(sums);
    }
  }

#pragma unroll
  for (int i = 0; i < 2 * kGroups; ++i) {
    float* pair = &partial[this_warp()][row + i % 2 * 8][i / 2 * kMmaColumns + this_lane() % 4 * 2];
    *reinterpret_cast<float2*>(pair) = {sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]};
  }
  __syncthreads();
  for (unsigned i = threadIdx.x; i < m * kRows; i += blockDim.x) {
    float total = 0;
#pragma unroll 4
    for (unsigned warp = 0; warp < warps_in_block(); ++warp) {
      total += partial[warp][i / kRows][i % kRows];
    }
    finish<T>(p.epilogue, p.shape, i / kRows, first + i % kRows, Floats<1>{total});
  }
}

}  // namespace

void linear_skinny(const SkinnyParams& p, const Queue& queue) {
  const SkinnyPlan plan = plan_skinny(p.shape.n, p.shape.k, queue.multiprocessors());
  const bool aligned = p.x.rows.aligned_to(kPackBytes) && p.weight.aligned_to(kPackBytes);
  const std::int64_t packed = aligned ? p.shape.k / kSkinnySpan * kSkinnySpan : 0;
  with_half_dtype(p.dtype(), [&]<class T> {
    launch(plan.groups == 1 ? skinny_kernel<T, 1> : skinny_kernel<T, 2>,
           {.grid = static_cast<unsigned>(ceil_div(p.shape.n, plan.groups * kMmaColumns)),
            .block = static_cast<unsigned>(plan.warps * kWarpSize),
            .shared_bytes = plan.warps * sizeof(WarpSums)},
           queue, Params{p, packed, plan.prefetched_rows});
  });
}

}  // namespace spotweld::gemm
