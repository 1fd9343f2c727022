// The work of a grouped matmul that belongs to no tile: checking the offsets and expert ids, and
// zeroing the rows that are in no group.
#pragma once

#include <cstdint>

#include "gemm/scaled_params.hpp"
#include "gpu/warp.cuh"

namespace spotweld::gemm {

/// The whole warp zeroes a row of any float dtype.
__device__ __forceinline__ void zero_row(const Row& row, int width) {
  const int halves = row.dtype == DType::kFloat32 ? 2 : 1;  // The 16-bit words in one element.
  const int per_pack = halves == 2 ? 4 : 8;
  const int packs = row.aligned_to(sizeof(uint4)) ? width / per_pack : 0;
#pragma unroll 1
  for (int pack = gpu::lane_id(); pack < packs; pack += gpu::kWarpSize) {
    row.as<uint4>()[pack] = {};
  }
#pragma unroll 1
  for (unsigned column = packs * per_pack + gpu::lane_id(); column < width;
       column += gpu::kWarpSize) {
    std::uint16_t* element = row.as<std::uint16_t>() + column * row.step * halves;
    element[0] = element[halves - 1] = 0;
  }
}

/// Reports bad offsets and expert ids, and zeroes the rows in no group if the call asks for that.
/// The first `cta_warps` warps of every CTA must call this, and they share the work.
__device__ __forceinline__ void check_groups_and_zero_ungrouped(const GroupOptions& group_options,
                                                                const Groups& groups,
                                                                const GemmShape& shape,
                                                                const Matrix& out,
                                                                unsigned cta_warps) {
  const std::int64_t warps = std::int64_t{gridDim.x} * gridDim.y * cta_warps;
  const std::int64_t warp =
      (std::int64_t{blockIdx.x} * gridDim.y + blockIdx.y) * cta_warps + gpu::warp_id();
#pragma unroll 1
  for (std::int64_t index = warp * gpu::kWarpSize + gpu::lane_id(); index <= groups.count;
       index += warps * gpu::kWarpSize) {
    group_options.faults.report(groups.fault_at(index, shape.m));
  }
  if (!group_options.zeroes_ungrouped) return;

  const int before = groups.before_first(shape.m).end;
  const int grouped = max(groups.after_last(shape.m).begin - before, 0);
#pragma unroll 1
  for (std::int64_t index = warp; index < shape.m - grouped; index += warps) {
    zero_row(out[index < before ? index : index + grouped], shape.n);
  }
}

}  // namespace spotweld::gemm
