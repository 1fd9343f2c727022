// The cost model with which plan_tiles() ranks the tilings of the Hopper matmul.
//
// A tiling's time is a weighted sum of terms, in cycles of the SM's top clock. The terms follow
// from the problem and from the GPU's SM count, cluster capacity and DRAM bandwidth. The weights
// describe the kernel on an SM of the H100 or H200, and scripts/fit_tile_model.py fits them to
// measured times. A change that shifts the kernel's balance calls for a new fit, as would the H20,
// whose tensor cores are slower.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "gemm/schedule/tiling.hpp"

namespace spotweld::gemm {

/// What a term occupies. All but kSerial work at the same time, so the busiest sets the pace.
enum Resource : std::uint8_t { kTensorCores, kSmLoads, kLatency, kL2, kDram, kPower, kSerial };

struct Weights {
  double half, scaled;  ///< For 16-bit operands, and for FP8 ones.
};

/// Calls `add(resource, name, value, weights)` for each term.
template <class Add>
void for_each_term(const Tiling& tiling, const Problem& problem, const Hardware& hardware,
                   Add add) {
  const Tile& tile = kTiles[tiling.tile];
  const ClusterShape& cluster = tiling.cluster;
  const auto real = [](auto value) { return static_cast<double>(value); };
  const double m = real(problem.m), n = real(problem.n), sms = hardware.sm_count;
  const double row_bytes = real(problem.k * tile.element_bytes());
  const double tiles_m = real(tiling.cluster_tiles_m), tiles_n = real(tiling.cluster_tiles_n);
  const double waves = std::ceil(tiles_m * tiles_n / tiling.clusters);
  const double k_tiles = std::ceil(row_bytes / kTileKBytes / cluster.splits);
  const double ctas_per_sm = std::ceil(tiling.clusters * cluster.ctas() / sms);
  const double valid_rows = std::min<double>(tiling.tile_rows, m);
  const double cta_steps = waves * k_tiles, sm_steps = cta_steps * ctas_per_sm;

  // An SM multiplies a k-tile for 32 elements of the output in a cycle. A lone FP8 consumer leaves
  // the tensor cores idle while it promotes, and a transposed one loads a factor for each row.
  const double mma = tiling.tile_rows * tile.columns / 32.0;
  add(kTensorCores, "mma", sm_steps * mma, {1.14, 1.22});
  add(kTensorCores, "k_tile", sm_steps * 100, {0, 0.69});
  add(kTensorCores, "lone_consumer", cta_steps * mma * (tile.consumers() == 1), {0, 0.32});
  add(kTensorCores, "factor_loads", sm_steps * tiling.tile_rows * tile.transposed, {0, 1.08});
  // At the power limit the clock falls with the work of all SMs, so idle ones are no pure loss.
  add(kPower, "mean_mma", tiles_m * tiles_n * cluster.ctas() * k_tiles * mma / sms, {0.75, 0.32});

  // An SM receives up to 64 bytes in a cycle. Multicast saves requests, but not bytes received.
  add(kSmLoads, "stage_bytes", sm_steps * (valid_rows + tile.columns) * kTileKBytes / 64,
      {0.45, 0.02});
  const double l2_row = row_bytes / 64 / sms;
  add(kL2, "requested", (m * tiles_n + n * tiles_m) * l2_row, {0.49, 0.13});
  add(kL2, "received", (m * tiles_n * cluster.columns + n * tiles_m * cluster.rows) * l2_row,
      {0.83, 1.23});
  // Finding and finishing a tile takes as long as several k-tiles.
  add(kLatency, "step", (cta_steps + 8 * waves) * 100, {0.47, 1.58});
  add(kLatency, "ring", cta_steps * 1000 / (tiling.stages - 1), {1.44, 0.5});

  // An operand costs more if several clusters read it, because they drift apart.
  const double out_bytes = 2 * m * n * (problem.has_residual ? 2 : tile.gated ? 0.5 : 1);
  const double dram_row = row_bytes / hardware.dram_bytes_per_cycle;
  add(kDram, "bytes", (m + n) * dram_row + out_bytes / hardware.dram_bytes_per_cycle, {1.16, 1.18});
  add(kDram, "x_reread", m * dram_row * (1 - 1 / tiles_n), {1.13, 2.08});
  add(kDram, "weight_reread", n * dram_row * (1 - 1 / tiles_m), {0.25, 0.2});

  // Ping-pong hides every epilogue but the last.
  const double epilogue = valid_rows * tile.columns / 16;
  const double exposed = epilogue * (tile.ping_pong ? 1 : waves);
  const double residual = exposed * problem.has_residual;
  add(kSerial, "epilogue", exposed, {1.3, 2.32});
  add(kSerial, "last_epilogue", epilogue, {0.35, 0});
  add(kSerial, "transposed_epilogue", exposed * tile.transposed, {0.71, 0.54});
  add(kSerial, "residual", residual, {0.89, 1.95});
  add(kSerial, "transposed_residual", residual * tile.transposed, {0.96, 0.53});
  add(kSerial, "activation", exposed * (tile.gated ? 0.5 : problem.has_activation), {2.61, 2.61});

  const bool splits = cluster.splits > 1;
  add(kSerial, "reduction", 1000.0 * splits, {1.48, 1.39});
  add(kSerial, "reduction_splits", 100.0 * splits * cluster.splits, {2.23, 1.36});
  add(kSerial, "reduction_elements", epilogue * splits, {2.74, 2.05});

  const bool leaves_room = tiling.shares_sm && tiling.clusters <= hardware.clusters[cluster.ctas()];
  add(kSerial, "launch", 1000, {3.26, 4.53});
  add(kSerial, "transposed_launch", 1000.0 * tile.transposed, {0.62, 0.76});
  add(kSerial, "multicast", 1000.0 * (cluster.tiles() > 1), {0.44, 0.23});
  add(kSerial, "late_successor", 1000.0 * !leaves_room, {1.39, 1.25});
}

inline double estimate_cycles(const Tiling& tiling, const Problem& problem,
                              const Hardware& hardware) {
  std::array<double, kSerial + 1> busy = {};
  const bool scaled = kTiles[tiling.tile].scaled;
  for_each_term(tiling, problem, hardware,
                [&](Resource resource, const char* /*name*/, double value, Weights weights) {
                  busy[resource] += value * (scaled ? weights.scaled : weights.half);
                });
  // The 4-norm is a smooth maximum.
  double fourth_powers = 0;
  for (int i = 0; i < kSerial; ++i) fourth_powers += busy[i] * busy[i] * busy[i] * busy[i];
  return std::sqrt(std::sqrt(fourth_powers)) + busy[kSerial];
}

}  // namespace spotweld::gemm
