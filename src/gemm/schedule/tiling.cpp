// The heuristics behind tiling.hpp, and the cost model with which plan_tiles() ranks its
// candidates.
#include "gemm/schedule/tiling.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

namespace spotweld::gemm {
namespace {

/// A matmul with so small a weight is bound by latency, and gains from prefetching all of it. With
/// a larger weight, that prefetch loses time.
bool is_small_weight(std::int64_t n, std::int64_t row_bytes) { return n * row_bytes <= 5'000'000; }

std::int64_t k_tiles_of(const Tile& tile, const GemmShape& shape) {
  return ceil_div(shape.k * tile.element_bytes(), kTileKBytes);
}

/// True if CTAs should use half an SM's smem, because the PDL successor would otherwise find too
/// few free SMs to start early on.
bool leaves_room_for_successor(const Tiling& tiling, int sm_count) {
  const Tile& tile = kTiles[tiling.tile];
  return tile.scaled && tile.fits_two_per_sm() && tiling.single_wave() &&
         tiling.cluster.tiles() == 1 && 2 * tiling.clusters * tiling.cluster.ctas() > sm_count;
}

/// The cost model's coefficients, in microseconds.
///
/// They are fitted, on an H100, to the measured times of every tile and cluster over about a
/// hundred model shapes, once for 16-bit operands and once for FP8. The model's choice is typically
/// within a few percent of the best. A change that shifts the kernel's balance calls for a new fit.
struct Costs {
  float mma;              ///< Tensor-core time for one element of a tile and one k-tile.
  float k_tile;           ///< The pipeline's fixed cost for one k-tile.
  float stage_row;        ///< The pipeline's cost for each operand row in a stage.
  float l2_byte;          ///< For each byte that a CTA loads from L2.
  float dram_byte;        ///< For each byte of the operands and the output.
  float reread_byte;      ///< For each operand byte that several clusters read.
  float epilogue;         ///< For each element of a tile whose epilogue is not hidden.
  float split_k;          ///< The fixed cost of a split-K reduction.
  float split_k_element;  ///< The reduction's cost for each element of a tile.
  float multicast;        ///< The fixed cost of sharing loads in a cluster.
  float pdl_overlap;      ///< The gain if leaves_room_for_successor().
};

constexpr Costs kHalfCosts = {
    .mma = 1.969e-5F,
    .k_tile = 0.1063F,
    .stage_row = 0.105e-3F,
    .l2_byte = 1 / 12.3e6F,
    .dram_byte = 1 / 2.938e6F,
    .reread_byte = 0.139e-7F,
    .epilogue = 0.453e-4F,
    .split_k = 0.328F,
    .split_k_element = 1.146e-4F,
    .multicast = 0.272F,
    .pdl_overlap = 0,
};
constexpr Costs kScaledCosts = {
    .mma = 1.499e-5F,
    .k_tile = 0.047F,
    .stage_row = 0.826e-3F,
    .l2_byte = 1 / 15.41e6F,
    .dram_byte = 1 / 3.349e6F,
    .reread_byte = 1.027e-7F,
    .epilogue = 0.889e-4F,
    .split_k = 0.36F,
    .split_k_element = 2.68e-4F,
    .multicast = 0.634F,
    .pdl_overlap = -0.566F,
};

/// Estimates a tiling's time, omitting the overhead that is common to all tilings.
float estimate_microseconds(const Tiling& tiling, const GemmShape& shape, int sm_count) {
  const Tile& tile = kTiles[tiling.tile];
  const ClusterShape& cluster = tiling.cluster;
  const Costs& cost = tile.scaled ? kScaledCosts : kHalfCosts;
  const auto as_float = [](auto value) { return static_cast<float>(value); };
  const float m = as_float(shape.m), n = as_float(shape.n);
  const float row_bytes = as_float(shape.k * tile.element_bytes());
  const float rows = as_float(tile.rows), columns = as_float(tile.columns);
  const float valid_rows = std::min(rows, m);
  const float waves = as_float(ceil_div(tiling.cluster_tiles(), tiling.clusters));
  const float k_tiles = as_float(ceil_div(k_tiles_of(tile, shape), cluster.splits));
  const float ctas_per_sm = as_float(ceil_div(tiling.clusters * cluster.ctas(), sm_count));
  const float l2_rows = as_float(tiling.cluster_tiles() * cluster.ctas()) * k_tiles *
                        (valid_rows / as_float(cluster.columns) + columns / as_float(cluster.rows));

  // These four overlap, so they are combined by a 4-norm, which is a smooth maximum.
  const float mma = waves * k_tiles * ctas_per_sm * rows * columns * cost.mma;
  const float pipeline =
      waves * k_tiles * ctas_per_sm * (cost.k_tile + (rows + columns) * cost.stage_row);
  const float l2 = l2_rows * kTileKBytes * cost.l2_byte;
  const float dram = ((m + n) * row_bytes + 2 * m * n) * cost.dram_byte;
  const auto fourth = [](double time) { return time * time * time * time; };
  const float mainloop =
      as_float(std::sqrt(std::sqrt(fourth(mma) + fourth(pipeline) + fourth(l2) + fourth(dram))));

  const float epilogue = (tile.ping_pong ? 1 : waves) * rows * columns * cost.epilogue;
  const float split_k =
      cluster.splits > 1 ? cost.split_k + valid_rows * columns * cost.split_k_element : 0;
  const float multicast = cluster.tiles() > 1 ? cost.multicast : 0;
  const float pdl_overlap = leaves_room_for_successor(tiling, sm_count) ? cost.pdl_overlap : 0;
  // An operand costs more if several clusters read it, so a cluster should share the larger one.
  const float reread_rows =
      m - m / as_float(tiling.cluster_tiles_n) + n - n / as_float(tiling.cluster_tiles_m);
  const float rereading = reread_rows * row_bytes * cost.reread_byte / waves;
  return mainloop + epilogue + split_k + multicast + pdl_overlap + rereading;
}

/// The most stages that fit in smem, if `ctas_per_sm` CTAs share an SM.
int stages_for(Tiling tiling, int ctas_per_sm) {
  constexpr int kOverheadBytes = 2048;  // A CTA's mbarriers, and the smem that CUDA reserves.
  const Tile& tile = kTiles[tiling.tile];
  const int share = (kSm90SmemBytes + kOverheadBytes) / ctas_per_sm - kOverheadBytes;
  tiling.stages = 0;
  return std::min((share - tiling.smem_bytes()) / (tile.stage_bytes() + tile.scale_bytes()),
                  kMaxStages);
}

/// A tiling with up to `max_clusters` clusters, and as many stages as fit with one CTA on an SM.
Tiling tiling_for(const Candidate& candidate, const GemmShape& shape, std::int64_t cluster_tiles_m,
                  std::int64_t max_clusters) {
  constexpr int kBandRows = 2048;
  const Tile& tile = kTiles[candidate.tile];
  const ClusterShape& cluster = candidate.cluster;
  Tiling tiling{
      .tile = candidate.tile,
      .cluster = cluster,
      .cluster_tiles_m = cluster_tiles_m,
      .cluster_tiles_n = ceil_div(shape.n, tile.columns * cluster.columns),
      .band_rows = kBandRows / (tile.rows * cluster.rows),
      .prefetches_weight = !tile.scaled && shape.m <= 256 && is_small_weight(shape.n, 2 * shape.k)};
  tiling.clusters = static_cast<int>(std::min(tiling.cluster_tiles(), max_clusters));
  tiling.stages = stages_for(tiling, 1);
  return tiling;
}

std::int64_t cluster_tile_rows(const Candidate& candidate) {
  return std::int64_t{kTiles[candidate.tile].rows} * candidate.cluster.rows;
}

}  // namespace

SkinnyPlan plan_skinny(std::int64_t n, std::int64_t k, int element_bytes, int sm_count) {
  const auto chunks = static_cast<int>(
      std::clamp<std::int64_t>(ceil_div(k * element_bytes, kSkinnyChunkBytes), 1, 64));
  const auto ctas_per_sm = [&](int n_tiles) { return ceil_div(n, 8 * n_tiles * sm_count); };
  // Two MMA tiles in a CTA share their loads of x. One tile spreads a narrow weight over more SMs,
  // which pays less often for FP8, because each CTA must also convert x.
  const int n_tiles = ctas_per_sm(1) <= element_bytes ? 1 : 2;
  // Take the most warps with which all CTAs run in one wave. If one wave is out of reach, give each
  // warp at least four chunks. Eight warps pay only for long rows, as 16 rows of x make their
  // reduction slow.
  const auto warps_in_one_wave = static_cast<int>(kSkinnyWarps / ctas_per_sm(n_tiles));
  const int warps =
      warps_in_one_wave >= 2 ? warps_in_one_wave : std::clamp(chunks / 4, 2, chunks < 64 ? 4 : 8);
  return {n_tiles, std::min(warps, chunks), is_small_weight(n, k * element_bytes)};
}

std::optional<Tiling> make_tiling(const Candidate& candidate, const GemmShape& shape,
                                  const gpu::ClusterCapacity& capacity) {
  const Tile& tile = kTiles[candidate.tile];
  const ClusterShape& cluster = candidate.cluster;
  // Small CTAs with a deep split finish so soon that two can share an SM.
  const bool two_per_sm = tile.fits_two_per_sm() && cluster.splits >= 4;
  const int max_clusters = capacity[cluster.ctas()] * (two_per_sm ? 2 : 1);
  if (max_clusters == 0 || shape.m <= cluster_tile_rows(candidate) - tile.rows) return std::nullopt;
  Tiling tiling =
      tiling_for(candidate, shape, ceil_div(shape.m, cluster_tile_rows(candidate)), max_clusters);
  if (two_per_sm || leaves_room_for_successor(tiling, capacity[1])) {
    tiling.stages = stages_for(tiling, 2);
  }
  if (cluster.splits > 1 && (!tiling.single_wave() || k_tiles_of(tile, shape) < cluster.splits)) {
    return std::nullopt;
  }
  return tiling;
}

Tiling plan_tiles(std::span<const Candidate> candidates, const GemmShape& shape,
                  const gpu::ClusterCapacity& capacity) {
  Tiling best = {};
  float least = std::numeric_limits<float>::infinity();
  for (const Candidate& candidate : candidates) {
    const std::optional<Tiling> tiling = make_tiling(candidate, shape, capacity);
    if (!tiling) continue;
    const float time = estimate_microseconds(*tiling, shape, capacity[1]);
    if (time < least) best = *tiling, least = time;
  }
  return best;
}

Tiling plan_wide_tiles(const GemmShape& shape, const gpu::ClusterCapacity& capacity) {
  const int splits = plan_tiles(kScaledCandidates, shape, capacity).cluster.splits;
  if (splits == 1) return plan_tiles(kWideCandidates, shape, capacity);
  const Candidate candidate{kWideCandidates[shape.m > 64].tile, {.splits = splits}};
  return tiling_for(candidate, shape, ceil_div(shape.m, cluster_tile_rows(candidate)),
                    std::numeric_limits<int>::max());
}

std::optional<Tiling> plan_gated_tiles(const GemmShape& shape,
                                       const gpu::ClusterCapacity& capacity) {
  constexpr float kLaunchMicroseconds = 1.5F;
  // All gated candidates have the same cluster, so the first tells whether any fits.
  if (!make_tiling(kGatedCandidates[0], shape, capacity)) return std::nullopt;
  const Tiling plain = plan_tiles(kCandidates, shape, capacity);
  const Tiling fused = plan_tiles(kGatedCandidates, shape, capacity);
  const auto time = [&](const Tiling& tiling) {
    return estimate_microseconds(tiling, shape, capacity[1]);
  };
  // The activation kernel would read the 16-bit product, and write half as much.
  const float bytes = 3 * static_cast<float>(shape.m) * static_cast<float>(shape.n);
  const float unfused = time(plain) + kLaunchMicroseconds + bytes * kHalfCosts.dram_byte;
  if (plain.cluster.splits > 1 || time(fused) > unfused) return std::nullopt;
  return fused;
}

Tiling make_grouped_tiling(const Candidate& candidate, const GemmShape& shape, int groups,
                           const gpu::ClusterCapacity& capacity) {
  return tiling_for(candidate, shape, max_tiles_m(shape.m, cluster_tile_rows(candidate), groups),
                    capacity[candidate.cluster.ctas()]);
}

Tiling plan_grouped_tiles(const GemmShape& shape, int groups,
                          const gpu::ClusterCapacity& capacity) {
  const std::int64_t mean_rows = shape.m / groups;
  const int size = mean_rows <= 40 ? 0 : mean_rows < 192 || capacity[2] == 0 ? 1 : 2;
  return make_grouped_tiling(kGroupedCandidates[size], shape, groups, capacity);
}

}  // namespace spotweld::gemm
