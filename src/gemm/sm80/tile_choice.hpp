// The choice among the portable matmuls' tiles. It needs no GPU, so that tests can try any model.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "gemm/gemm_params.hpp"
#include "gemm/sm80/tiles.hpp"

namespace spotweld::gemm::sm80 {

struct GpuModel {
  int arch;  ///< The compute capability, such as 89.
  int sm_count;
  int sm_smem_bytes;
};

enum class Operands : std::uint8_t { kHalf, kE4m3 };

/// The cycles of arithmetic that each column of K in a tile costs an SM.
constexpr double math_cycles(const TileConfig& tile, Operands operands, int arch) {
  const bool is_rtx = (arch > 80 && arch < 90) || arch >= 120;
  const double multiply_adds_per_cycle = is_rtx ? 512 : arch == 80 ? 1024 : 2048;
  const double cycles = tile.m * tile.n / multiply_adds_per_cycle;
  if (operands == Operands::kHalf) return cycles;
  if (arch < 89) {
    // Each warp widens its own codes, with five instructions apiece, on an SM's 64 integer lanes.
    return std::max(cycles, tile.warps_per_slice() * (tile.warp_m + tile.warp_n) * 5 / 64.0);
  }
  // Without FP8 tensor cores (gpu/mma_e4m3.cuh), widening and scaling about double the time.
  return is_rtx ? cycles / 2 : cycles * 2;
}

/// Estimates the cycles that the busiest SM spends on each column of K, if the output has `count`
/// tiles. A tile pays for its arithmetic, and for reading its operands from L2.
constexpr double cycles_per_column(const TileConfig& tile, std::int64_t count, Operands operands,
                                   const GpuModel& gpu) {
  constexpr double kL2BytesPerCycle = 64;
  constexpr int kReservedSmemBytes = 1024;
  // A CTA that is alone on its SM leaves it idle at barriers, and while it starts and ends.
  constexpr double kAlone = 1.2;
  const std::int64_t waves = ceil_div(count, gpu.sm_count);
  const bool shares_sm = waves > 1 && tile.ctas > 1 &&
                         2 * (tile.pipeline_bytes() + kReservedSmemBytes) <= gpu.sm_smem_bytes;
  const int column_bytes = (tile.m + tile.n) * (operands == Operands::kHalf ? 2 : 1);
  const double cycles = math_cycles(tile, operands, gpu.arch) + column_bytes / kL2BytesPerCycle;
  return static_cast<double>(waves) * (shares_sm ? cycles : cycles * kAlone);
}

/// Returns the index of the fastest tile for `batch` matmuls, or of the largest among equals. The
/// rows of a grouped matmul are taken to be spread evenly over its `groups`.
constexpr int choose_tile(std::span<const TileConfig> tiles, Operands operands, const GpuModel& gpu,
                          const GemmShape& shape, std::int64_t batch = 1, std::int64_t groups = 1) {
  const std::int64_t parts = std::max<std::int64_t>(std::min(groups, shape.m), 1);
  const auto cycles = [&](const TileConfig& tile) {
    const std::int64_t rows = parts * ceil_div(ceil_div(shape.m, parts), tile.m);
    return cycles_per_column(tile, batch * rows * ceil_div(shape.n, tile.n), operands, gpu);
  };
  return static_cast<int>(std::ranges::min_element(tiles, {}, cycles) - tiles.begin());
}

}  // namespace spotweld::gemm::sm80
