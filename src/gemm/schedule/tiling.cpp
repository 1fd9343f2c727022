// The heuristics behind tiling.hpp.
#include "gemm/schedule/tiling.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <optional>

#include "gemm/schedule/cost_model.hpp"

namespace spotweld::gemm {
namespace {

/// A matmul with so small a weight is bound by latency, and gains from prefetching all of it. With
/// a larger weight, that prefetch loses time.
bool is_small_weight(std::int64_t n, std::int64_t row_bytes, const Hardware& hardware) {
  return n * row_bytes < hardware.l2_bytes / 10;
}

/// The most stages that fit in a CTA's smem.
int stages_for(Tiling tiling) {
  constexpr int kReservedBytes = 1024;  // CUDA takes this much smem for each CTA.
  const int share = (kSm90SmemBytes + kReservedBytes) / (tiling.shares_sm ? 2 : 1) - kReservedBytes;
  tiling.stages = 0;
  return std::min((share - tiling.smem_bytes()) / (tiling.stage_bytes() + tiling.scale_bytes),
                  kMaxStages);
}

/// The side of the square that one wave of the largest tiles covers.
std::int64_t band_height(const Hardware& hardware) {
  return std::llround(std::sqrt(hardware.sm_count * 128.0 * 256));
}

/// A tiling with up to `max_clusters` clusters.
Tiling tiling_for(const Candidate& candidate, const Problem& problem, const Hardware& hardware,
                  int tile_rows, std::int64_t cluster_tiles_m, std::int64_t max_clusters) {
  const Tile& tile = kTiles[candidate.tile];
  const ClusterShape& cluster = candidate.cluster;
  Tiling tiling{candidate};
  tiling.tile_rows = tile_rows;
  tiling.cluster_tiles_m = cluster_tiles_m;
  tiling.cluster_tiles_n = ceil_div(problem.n, tile.columns * cluster.columns);
  tiling.clusters = static_cast<int>(std::min(tiling.cluster_tiles(), max_clusters));
  // The bands are equal, because a thin last one would read the whole weight for a few rows.
  const std::int64_t height = band_height(hardware);
  const std::int64_t rows = cluster_tiles_m * cluster.rows * tile_rows;
  const std::int64_t bands = std::max<std::int64_t>((rows + height / 2) / height, 1);
  tiling.band_rows = static_cast<int>(ceil_div(cluster_tiles_m, bands));
  tiling.scale_bytes =
      tile.scale_bytes() + (tile.scaled && problem.has_column_scales ? 4 * tile.columns : 0);
  tiling.stages = stages_for(tiling);
  tiling.prefetches_weight =
      problem.m <= 128 && is_small_weight(problem.n, problem.k * tile.element_bytes(), hardware);
  tiling.streams_weight = cluster_tiles_m * cluster.rows == 1;
  return tiling;
}

template <class Visit>
void for_each_tiling(const Candidate& candidate, const Problem& problem, const Hardware& hardware,
                     Visit visit) {
  const Tile& tile = kTiles[candidate.tile];
  const ClusterShape& cluster = candidate.cluster;
  const int max_clusters = hardware.clusters[cluster.ctas()] * (candidate.shares_sm ? 2 : 1);
  const std::int64_t k_tiles = ceil_div(problem.k * tile.element_bytes(), kTileKBytes);
  if (max_clusters == 0 || k_tiles < cluster.splits) return;
  std::int64_t last_tiles_m = 0;
  for (int rows = tile.transposed ? tile.min_width() : tile.rows; rows <= tile.rows; rows += 8) {
    const std::int64_t tiles_m = ceil_div(problem.m, rows * cluster.rows);
    if (tiles_m == last_tiles_m || problem.m <= std::int64_t{rows} * (cluster.rows - 1)) continue;
    last_tiles_m = tiles_m;
    const Tiling tiling = tiling_for(candidate, problem, hardware, rows, tiles_m, max_clusters);
    if (cluster.splits == 1 || tiling.single_wave()) visit(tiling);
  }
}

Tiling cheapest_tiling(std::span<const Candidate> candidates, const Problem& problem,
                       const Hardware& hardware) {
  Tiling best = {};
  double least = std::numeric_limits<double>::infinity();
  for (const Candidate& candidate : candidates) {
    for_each_tiling(candidate, problem, hardware, [&](const Tiling& tiling) {
      const double cycles = estimate_cycles(tiling, problem, hardware);
      if (cycles < least) best = tiling, least = cycles;
    });
  }
  return best;
}

}  // namespace

SkinnyPlan plan_skinny(std::int64_t n, std::int64_t k, int element_bytes,
                       const Hardware& hardware) {
  const auto chunks = static_cast<int>(
      std::clamp<std::int64_t>(ceil_div(k * element_bytes, kSkinnyChunkBytes), 1, 1024));
  const std::int64_t sm_columns = std::max<std::int64_t>(ceil_div(n, hardware.sm_count), 1);
  const std::int64_t least_ctas_per_sm = ceil_div(sm_columns, SkinnyPlan::kMaxColumns);

  // Take the most warps with which all CTAs run in one wave.
  int warps = static_cast<int>(kSkinnyWarps / least_ctas_per_sm);
  if (warps < 2) {
    // One wave is out of reach, so give each warp at least four chunks. Eight warps pay only for
    // long rows, as 16 rows of x make their reduction slow.
    warps = std::clamp(chunks / 4, 2, chunks < 64 ? 4 : 8);
  } else if ((warps == 2 || warps == 4) && chunks >= 16 * warps) {
    // SMs drift apart over so many chunks. With two waves, the faster ones take more CTAs.
    warps *= 2;
  }

  // The SM with the most to read sets the time, and under PDL the first SMs to become free take as
  // many CTAs as they can hold. So the columns are spread over waves that fill every SM.
  const int resident_ctas = kSkinnyWarps / warps;
  const std::int64_t sm_ctas = round_up(least_ctas_per_sm, resident_ctas);
  const int columns =
      std::max(static_cast<int>(ceil_div(sm_columns, sm_ctas)), SkinnyPlan::kTileColumns);

  // Fewer warps may cover K in as many rounds, but they must not leave room for another CTA.
  const int rounds = ceil_div(chunks, warps);
  warps = std::max(ceil_div(chunks, rounds), kSkinnyWarps / (resident_ctas + 1) + 1);
  return {columns, std::min(warps, chunks), is_small_weight(n, k * element_bytes, hardware)};
}

std::vector<Tiling> tilings_of(const Candidate& candidate, const Problem& problem,
                               const Hardware& hardware) {
  std::vector<Tiling> tilings;
  for_each_tiling(candidate, problem, hardware,
                  [&](const Tiling& tiling) { tilings.push_back(tiling); });
  return tilings;
}

Tiling plan_tiles(std::span<const Candidate> candidates, const Problem& problem,
                  const Hardware& hardware) {
  // The search takes longer than a launch, and a model's layers repeat a few problems.
  struct Choice {
    std::span<const Candidate> candidates;
    Problem problem;
    Hardware hardware;
    Tiling tiling;
  };
  constinit thread_local std::array<Choice, 16> recent = {};
  constinit thread_local unsigned searches = 0;
  for (const Choice& choice : recent) {
    if (choice.problem == problem && choice.candidates.data() == candidates.data() &&
        choice.candidates.size() == candidates.size() && choice.hardware == hardware) {
      return choice.tiling;
    }
  }
  const Tiling tiling = cheapest_tiling(candidates, problem, hardware);
  recent[searches++ % recent.size()] = {candidates, problem, hardware, tiling};
  return tiling;
}

Tiling plan_wide_tiles(const Problem& problem, bool stages_groups, const Hardware& hardware) {
  const int splits = plan_tiles(kScaledCandidates, problem, hardware).cluster.splits;
  const auto wide =
      std::span(kWideCandidates).first(std::size(kWideCandidates) - (stages_groups ? 1 : 0));
  if (splits == 1) return plan_tiles(wide, problem, hardware);
  const Candidate candidate{kWideCandidates[problem.m > 64].tile, {.splits = splits}};
  const int rows = kTiles[candidate.tile].rows;
  return tiling_for(candidate, problem, hardware, rows, ceil_div(problem.m, rows),
                    std::numeric_limits<int>::max());
}

std::optional<Tiling> plan_gated_tiles(bool scaled, const Problem& problem,
                                       const Hardware& hardware) {
  constexpr double kLaunchCycles = 3000;
  // With fewer rows the weight's bytes set the pace, and narrow tiles read them best.
  if (problem.m <= 128) return std::nullopt;
  using List = std::span<const Candidate>;
  const Tiling plain =
      plan_tiles(scaled ? List(kScaledCandidates) : kCandidates, problem, hardware);
  const Tiling fused =
      plan_tiles(scaled ? List(kGatedScaledCandidates) : kGatedCandidates, problem, hardware);
  // The activation kernel would read the 16-bit product, and write up to half as much.
  const double bytes = 3 * static_cast<double>(problem.m) * static_cast<double>(problem.n);
  const double unfused = estimate_cycles(plain, problem, hardware) + kLaunchCycles +
                         bytes / hardware.dram_bytes_per_cycle;
  if (plain.cluster.splits > 1 || estimate_cycles(fused, problem, hardware) > unfused) {
    return std::nullopt;
  }
  return fused;
}

Tiling make_grouped_tiling(const Candidate& candidate, const Problem& problem, int groups,
                           const Hardware& hardware) {
  const int rows = kTiles[candidate.tile].rows;
  const std::int64_t tiles_m = max_tiles_m(problem.m, rows * candidate.cluster.rows, groups);
  Tiling tiling = tiling_for(candidate, problem, hardware, rows, tiles_m,
                             hardware.clusters[candidate.cluster.ctas()]);
  // Only the device knows which weights are read, and a band lies within one group.
  tiling.prefetches_weight = false;
  tiling.band_rows = static_cast<int>(std::max<std::int64_t>(band_height(hardware) / rows, 1));
  return tiling;
}

Tiling plan_grouped_tiles(const Problem& problem, int groups, const Hardware& hardware) {
  const std::int64_t mean_rows = problem.m / groups;
  const int size =
      (mean_rows > 40) + (mean_rows >= 192) + (mean_rows >= 512 && hardware.clusters[2] > 0);
  return make_grouped_tiling(kGroupedCandidates[size], problem, groups, hardware);
}

}  // namespace spotweld::gemm
