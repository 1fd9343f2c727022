// The host's choice of how a matmul is cut up: the tile, cluster and stages of the Hopper kernel,
// and the CTA shape of the skinny kernels. These are pure functions of the problem and the GPU's
// properties, so they can be tested without a GPU.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "gemm/gemm_params.hpp"
#include "gemm/schedule/tiles.hpp"

namespace spotweld::gemm {

/// The properties of a GPU that the choices follow from.
struct Hardware {
  int sm_count;
  gpu::ClusterCapacity clusters;
  std::int64_t l2_bytes;
  double dram_bytes_per_cycle;

  static Hardware of(const gpu::Queue& queue) {
    return {queue.sm_count(), queue.cluster_capacity(), queue.memory().l2_bytes,
            queue.memory().bytes_per_cycle};
  }
  bool operator==(const Hardware&) const = default;
};

/// The chunk of each row that a warp of the skinny kernels loads in one iteration.
inline constexpr int kSkinnyChunkBytes = 256;

/// The number of skinny-kernel warps that fit on an SM.
inline constexpr int kSkinnyWarps = 16;

/// The launch shape of a skinny kernel, which is one for up to 16 rows (skinny/skinny.cuh).
struct SkinnyPlan {
  static constexpr int kTileColumns = 8, kMaxColumns = 2 * kTileColumns;

  int columns;  ///< A CTA takes this many rows of the weight.
  int warps;    ///< A CTA's warps split K, so their number decides the bits of the result.
  bool has_small_weight;  ///< The matmul is bound by latency, so all of the weight is prefetched.

  /// The MMA tiles that hold a CTA's columns: 1 or 2.
  constexpr int n_tiles() const { return ceil_div(columns, kTileColumns); }
};

/// The plan does not depend on M, which is why a row has the same bits in any batch.
SPOTWELD_API SkinnyPlan plan_skinny(std::int64_t n, std::int64_t k, int element_bytes,
                                    const Hardware& hardware);

/// What the choice of a Tiling depends on. It must not depend on the output's dtype or layout, or a
/// quantized output would not get the accumulator bits of a plain one. The epilogue does count, so
/// it can change how K is split.
struct Problem {
  std::int64_t m, n, k;  ///< `k` must not be zero. For a gated matmul, `n` counts both halves.
  bool has_residual = false, has_activation = false;
  bool has_column_scales = false;  ///< See the function of that name, in scaled_kernels.cuh.

  static Problem of(const GemmShape& shape, const EpilogueParams& epilogue,
                    bool has_column_scales = false) {
    return {shape.m,
            shape.n,
            shape.k,
            static_cast<bool>(epilogue.residual),
            epilogue.activation != Activation::kNone,
            has_column_scales};
  }
  bool operator==(const Problem&) const = default;
};

inline constexpr int kMaxStages = 16;
/// The most smem that a CTA can have on Hopper, and the part that the mbarriers and a grouped
/// matmul's WorkRing take. The kernel asks for all of it as dynamic smem, so it can have no static
/// smem.
inline constexpr int kSm90SmemBytes = 227 * 1024, kBarrierBytes = 16 * kMaxStages + 144;

/// Everything that the launch of the Hopper kernel needs to know about the chosen candidate.
struct Tiling : Candidate {
  int tile_rows = 0;  ///< The tile's own, unless it is transposed.
  /// The number of cluster tiles along M and along N.
  std::int64_t cluster_tiles_m = 0, cluster_tiles_n = 0;
  int clusters = 0;   ///< The number of persistent clusters in the grid.
  int band_rows = 0;  ///< The height of a band of TileOrder, in cluster tiles.
  int stages = 0;
  int scale_bytes = 0;             ///< The size of a stage's scales.
  bool prefetches_weight = false;  ///< Prefetch the weight into L2 while the previous kernel runs.
  bool streams_weight = false;     ///< One CTA alone reads each row of the weight.

  constexpr std::int64_t cluster_tiles() const { return cluster_tiles_m * cluster_tiles_n; }

  /// True if no CTA has a second tile, as with split-K. The epilogue then reuses the stages' smem.
  constexpr bool single_wave() const { return clusters == cluster_tiles(); }

  constexpr int stage_bytes() const { return (tile_rows + kTiles[tile].columns) * kTileKBytes; }

  /// Smem holds the stages, the warps' staging buffers, the stages' scales and their mbarriers.
  constexpr int staging_offset() const { return single_wave() ? 0 : stages * stage_bytes(); }
  constexpr int scales_offset() const {
    const Tile& t = kTiles[tile];
    return stages * stage_bytes() + (single_wave() ? 0 : t.consumer_warps() * t.staging_bytes);
  }
  constexpr int barriers_offset() const { return scales_offset() + stages * scale_bytes; }
  constexpr int smem_bytes() const { return barriers_offset() + kBarrierBytes; }
};

/// Returns the tilings of a candidate that suit the problem and the GPU. A transposed tile has one
/// for each number of tiles along M, with the least height that gives that number.
std::vector<Tiling> tilings_of(const Candidate& candidate, const Problem& problem,
                               const Hardware& hardware);

/// Picks the tiling that cost_model.hpp finds fastest. A thread remembers its recent choices, so
/// `candidates` must be from one of the lists in tiles.hpp.
SPOTWELD_API Tiling plan_tiles(std::span<const Candidate> candidates, const Problem& problem,
                               const Hardware& hardware);

/// Picks a tile of kWideCandidates. It splits K as the best of kScaledCandidates would, so that
/// every kind of output gets the same accumulator bits. With `stages_groups`, a warp must have room
/// for a quantization group in FP32.
SPOTWELD_API Tiling plan_wide_tiles(const Problem& problem, bool stages_groups,
                                    const Hardware& hardware);

/// Picks one of kGatedCandidates or kGatedScaledCandidates. It returns nothing if a plain matmul
/// and an activation kernel would be faster, or would give other bits by splitting K.
std::optional<Tiling> plan_gated_tiles(bool scaled, const Problem& problem,
                                       const Hardware& hardware);

/// The most tiles along M that `groups` groups can need, since each group starts a new tile.
constexpr std::int64_t max_tiles_m(std::int64_t rows, std::int64_t tile_rows, int groups) {
  return std::min(ceil_div(rows, tile_rows) + groups - 1, rows);
}

/// Picks the tiling of a grouped FP8 matmul from the mean size of a group. Only the device knows
/// the offsets, so `cluster_tiles_m` is an upper bound.
Tiling plan_grouped_tiles(const Problem& problem, int groups, const Hardware& hardware);

/// The tiling of a grouped matmul on one of kGroupedCandidates.
Tiling make_grouped_tiling(const Candidate& candidate, const Problem& problem, int groups,
                           const Hardware& hardware);

}  // namespace spotweld::gemm
