// What the launchers of the portable matmuls share.
#pragma once

#include <utility>

#include "gemm/sm80/tile_choice.hpp"
#include "gpu/runtime/launch.cuh"

namespace spotweld::gemm::sm80 {

/// The height of a TileOrder's bands, in rows of the output.
inline constexpr int kBandRows = 2048;

inline GpuModel model_of(const gpu::Queue& queue) {
  return {queue.sm().arch, queue.sm_count(), queue.sm().smem_bytes};
}

/// Calls `run.operator()<kIndex>()`, where kIndex equals `index` and is below kCount.
template <int kCount, class Run>
void with_index(int index, Run run) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    ((index == kIndex ? run.template operator()<kIndex>() : void()), ...);
  }
  (std::make_integer_sequence<int, kCount>());
}

/// Like linear_sm80(), but with kLinearTiles[tile].
void linear_in_tile(const LinearBatch& batch, int tile, const gpu::Queue& queue);

}  // namespace spotweld::gemm::sm80
