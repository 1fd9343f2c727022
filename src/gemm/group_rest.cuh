// The work of a grouped matmul that belongs to no tile.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/scaled_params.hpp"
#include "gpu/warp.cuh"

namespace spotweld::gemm {

/// Reports bad offsets and expert ids, and zeroes the rows in no group if the call asks for that.
/// The first `block_warps` warps of every block call this, and share the work.
__device__ __forceinline__ void check_groups_and_zero_the_rest(const Groups& groups,
                                                               const GemmShape& shape,
                                                               const Matrix& out,
                                                               unsigned block_warps) {
  constexpr int kColumns = 8;
  const std::int64_t warps = std::int64_t{gridDim.x} * gridDim.y * block_warps;
  const std::int64_t warp =
      (std::int64_t{blockIdx.x} * gridDim.y + blockIdx.y) * block_warps + gpu::this_warp();
#pragma unroll 1
  for (std::int64_t index = warp * gpu::kWarpSize + gpu::this_lane(); index <= groups.count;
       index += warps * gpu::kWarpSize) {
    groups.faults.report(groups.fault_at(index, shape.m));
  }
  if (!groups.zeroes_ungrouped) return;

  const int before = groups.before_first(shape.m).end;
  const int grouped = max(groups.after_last(shape.m).begin - before, 0);
#pragma unroll 1
  for (std::int64_t number = warp; number < shape.m - grouped; number += warps) {
    const Row row = out[number < before ? number : number + grouped];
#pragma unroll 1
    for (std::int64_t column = gpu::this_lane() * kColumns; column < shape.n;
         column += gpu::kWarpSize * kColumns) {
      Columns<EitherHalf, kColumns>(column, shape.n).store(row, {});
    }
  }
}

}  // namespace spotweld::gemm
