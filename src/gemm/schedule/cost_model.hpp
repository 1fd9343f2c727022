// The cost model with which plan_tiles() ranks the tilings of the Hopper matmul.
//
// A tiling's time is a weighted sum of terms, in cycles of the SM's top clock. The terms follow
// from the problem and from the GPU's SM count, cluster capacity, L2 size and DRAM bandwidth. The
// weights describe the kernel on an SM of the H100 or H200, and scripts/fit_tile_model.py fits them
// to measured times. A change that shifts the kernel's balance calls for a new fit, as would the
// H20, whose tensor cores are slower.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "gemm/schedule/tiling.hpp"

namespace spotweld::gemm {

/// What a term occupies. All but kSerial work at the same time, so the busiest sets the pace.
enum Resource : std::uint8_t { kTensorCores, kLatency, kL2, kDram, kPower, kSerial };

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
  const double ctas = tiling.clusters * cluster.ctas(), ctas_per_sm = std::ceil(ctas / sms);
  const double valid_rows = std::min<double>(tiling.tile_rows, m);
  const double cta_steps = waves * k_tiles, sm_steps = cta_steps * ctas_per_sm;
  const double mean_steps = tiles_m * tiles_n * cluster.ctas() * k_tiles / sms;
  const int capacity = hardware.clusters[cluster.ctas()];
  const bool splits = cluster.splits > 1, multicasts = cluster.tiles() > 1;
  // With up to half of the SMs in use, each has its TPC to itself, and the next kernel finds room.
  const bool is_dense = 2 * tiling.clusters > capacity;

  // An SM multiplies a k-tile for 32 elements of the output in a cycle. A lone FP8 consumer leaves
  // the tensor cores idle while it promotes, and a transposed one loads a factor for each row.
  const double mma = tiling.tile_rows * tile.columns / 32.0;
  const double a_rows = tile.transposed ? tile.columns : tile.rows;
  add(kTensorCores, "mma", sm_steps * mma, {1.11, 1.09});
  add(kTensorCores, "a_operand", sm_steps * a_rows, {0.03, 1.05});
  add(kTensorCores, "lone_consumer", cta_steps * mma * (tile.consumers() == 1), {0, 0.77});
  add(kTensorCores, "factor_loads", sm_steps * tiling.tile_rows * tile.transposed, {0.03, 1.3});
  // Loads go on during an epilogue, and ping-pong hides it from the tensor cores too.
  const double epilogue = valid_rows * tile.columns / 16;
  const double earlier_epilogues = tile.ping_pong ? 0 : epilogue * (waves - 1);
  add(kTensorCores, "earlier_epilogues", earlier_epilogues, {0.96, 2.06});
  // At the power limit the clock falls with the work of all SMs, so idle ones are no pure loss.
  add(kPower, "mean_mma", mean_steps * mma, {0.33, 0.85});

  // Finding and finishing a tile takes as long as several k-tiles.
  const double ring = cta_steps * 1000 / (tiling.stages - 1);
  add(kLatency, "step", (cta_steps + 8 * waves) * 100, {0.86, 1.33});
  add(kLatency, "ring", ring, {1.11, 0.43});
  add(kLatency, "multicast_ring", ring * multicasts, {0.45, 0.49});

  // An SM receives up to 64 bytes in a cycle. Multicast saves requests, but not bytes received. L2
  // serves neighbouring SMs' equal requests together, and neighbours that split K have none.
  constexpr double kRowCycles = kTileKBytes / 64.0;
  const double received = (valid_rows + tile.columns) * kRowCycles;
  const double x_requests = valid_rows / cluster.columns * kRowCycles;
  const double weight_requests = real(tile.columns) / cluster.rows * kRowCycles;
  const double requests = x_requests + weight_requests;
  const double rereads = tiles_m > 1 ? sm_steps * weight_requests : 0;
  // Clusters that do not all fit side by side double up on some SMs, while others stay idle.
  const double crowding = std::max(std::ceil(real(tiling.clusters) / capacity) - ctas_per_sm, 0.0);
  add(kL2, "received", mean_steps * received, {0.43, 0.68});
  add(kL2, "small_clusters", sm_steps * received * (cluster.ctas() < 4), {0.11, 0.1});
  add(kL2, "x_requests", mean_steps * x_requests, {0.67, 0.31});
  add(kL2, "weight_rereads", rereads * is_dense, {0.52, 0.26});
  add(kL2, "split_requests", sm_steps * requests * splits, {0.34, 0.38});
  add(kL2, "crowded_requests", cta_steps * requests * crowding, {1.24, 1.24});

  // An operand costs more if several clusters read it, because they drift apart.
  const double dram_row = row_bytes / hardware.dram_bytes_per_cycle;
  add(kL2, "x_drift", m * dram_row * (1 - 1 / tiles_n), {1.09, 1.63});
  add(kSerial, "weight_drift", n * dram_row * (1 - 1 / tiles_m), {0.13, 0.11});

  // DRAM is fastest if all SMs read to the end, with neither few nor many bytes in flight.
  const double out_bytes = 2 * m * n * (problem.has_residual ? 2 : tile.gated ? 0.5 : 1);
  const double dram = (m + n) * dram_row + out_bytes / hardware.dram_bytes_per_cycle;
  const double in_flight =
      ctas * tiling.stages * tile.columns * kTileKBytes / real(hardware.l2_bytes);
  add(kDram, "bytes", dram, {0.92, 0.59});
  add(kDram, "idle_sms", dram * (1 - mean_steps / sm_steps) * is_dense, {0.21, 0.15});
  add(kDram, "last_wave", dram * (1 - tiles_m * tiles_n / (waves * tiling.clusters)), {0.2, 0.26});
  add(kDram, "few_in_flight", dram * cluster.rows / in_flight / 50, {0.63, 0.91});
  add(kDram, "many_in_flight", dram * std::min(2 * in_flight, 1.0), {0.1, 0.45});
  add(kDram, "streamed", dram * tiling.streams_weight, {0.07, 0.17});
  add(kDram, "weight_requests", mean_steps * weight_requests, {0.32, 0.83});
  add(kDram, "clusters_reread", rereads * (cluster.ctas() > 1), {0.25, 0.22});

  const double exposed = epilogue + earlier_epilogues, residual = exposed * problem.has_residual;
  add(kSerial, "first_stage", received * ctas_per_sm, {3.27, 1.02});
  add(kSerial, "first_ring", received * ctas_per_sm * std::min<double>(tiling.stages, k_tiles),
      {0.14, 0.31});
  add(kSerial, "earlier_stores", earlier_epilogues, {0.89, 0.71});
  add(kSerial, "last_epilogue", epilogue, {0.78, 1.56});
  add(kSerial, "idle_consumer", epilogue * (tile.ping_pong && waves == 1), {0.99, 0});
  add(kSerial, "transposed_epilogue", exposed * tile.transposed, {0.74, 0.8});
  add(kSerial, "residual", residual, {0.08, 1.02});
  add(kSerial, "transposed_residual", residual * tile.transposed, {0.98, 0.43});
  // A gate has half as many outputs, but after an FP8 matmul those are usually quantized too.
  const double activations = !tile.gated ? problem.has_activation : tile.scaled ? 1.2 : 0.5;
  add(kSerial, "activation", exposed * activations, {1.85, 1.79});
  add(kSerial, "reduction", 1000.0 * splits, {0.96, 0.75});
  add(kSerial, "reduction_splits", 100.0 * splits * cluster.splits, {2.22, 2.49});
  add(kSerial, "reduction_elements", epilogue * splits, {3.17, 2.8});

  const bool leaves_room = !is_dense || (tiling.shares_sm && tiling.clusters <= capacity);
  add(kSerial, "launch", 1000, {1.37, 2.57});
  add(kSerial, "transposed_launch", 1000.0 * tile.transposed, {0.94, 1.11});
  add(kSerial, "whole_sm", 1000.0 * !tiling.shares_sm, {0.55, 0.42});
  add(kSerial, "late_successor", 1000.0 * !leaves_room, {0.7, 0.71});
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
