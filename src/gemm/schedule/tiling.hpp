// The host's choice of how a matmul is cut up: the tile, cluster and stages of the Hopper kernel,
// and the CTA shape of the skinny kernels. These are pure functions of the shape and the GPU's
// size, so they can be tested without a GPU.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "gemm/gemm_params.hpp"

namespace spotweld::gemm {

/// The depth of a k-tile in the tiled kernels. It is one row of the 128-byte swizzle.
inline constexpr int kTileKBytes = 128;

/// The chunk of each row that a warp of the skinny kernels loads in one iteration.
inline constexpr int kSkinnyChunkBytes = 256;

/// The number of skinny-kernel warps that fit on an SM.
inline constexpr int kSkinnyWarps = 16;

/// The launch shape of a skinny kernel, which is one for up to 16 rows (skinny/skinny.cuh).
struct SkinnyPlan {
  int n_tiles;  ///< A CTA takes this many MMA tiles of 8 weight rows: 1 or 2.
  int warps;    ///< A CTA's warps split K, so their number decides the bits of the result.
  bool has_small_weight;  ///< The matmul is bound by latency, so all of the weight is prefetched.
};

/// The plan does not depend on M, which is why a row has the same bits in any batch.
SPOTWELD_API SkinnyPlan plan_skinny(std::int64_t n, std::int64_t k, int element_bytes,
                                    int sm_count);

/// The tile of the output that a CTA of the Hopper kernel computes at a time.
struct Tile {
  int rows, columns;
  /// The two consumers take whole tiles in alternation. Otherwise they are cooperative, and each
  /// has 64 rows of every tile.
  bool ping_pong = false;
  bool scaled = false;       ///< The operands are FP8, and each stage comes with their scales.
  int staging_bytes = 4096;  ///< The size of each consumer warp's epilogue buffer in smem.
  /// The left half of the columns is from the gate's rows of the weight, and the right half from
  /// the same rows of the up projection.
  bool gated = false;

  constexpr bool operator==(const Tile&) const = default;

  /// The tile that is stored.
  constexpr Tile output() const {
    return {rows, gated ? columns / 2 : columns, ping_pong, scaled, staging_bytes};
  }
  /// The number of consumer warpgroups.
  constexpr int consumers() const { return rows / 64; }
  constexpr int consumer_rows() const { return ping_pong ? rows : 64; }
  constexpr int consumer_warps() const { return 4 * consumers(); }
  /// The number of consumer warps that work on one tile.
  constexpr int tile_warps() const { return ping_pong ? 4 : consumer_warps(); }
  /// True if a warp's staging buffer holds all 16 of its rows as 16-bit values.
  constexpr bool can_stage_whole_tile() const {
    return !ping_pong && staging_bytes >= 32 * columns;
  }
  /// True if the kernel for this tile supports split-K.
  constexpr bool can_split() const { return !ping_pong && columns <= 128; }
  /// True if an SM has the registers for two CTAs.
  constexpr bool fits_two_per_sm() const { return rows * columns <= 64 * 64; }
  constexpr int element_bytes() const { return scaled ? 1 : 2; }
  constexpr int stage_bytes() const { return (rows + columns) * kTileKBytes; }
  /// The size of StageScales.
  constexpr int scale_bytes() const { return scaled ? 4 * (rows + columns + 8) : 0; }
};

constexpr Tile ping_pong(int rows, int columns) { return {rows, columns, true}; }
constexpr Tile scaled(int rows, int columns, int staging_bytes = 4096) {
  return {rows, columns, false, true, staging_bytes};
}
constexpr Tile gated(Tile tile) {
  tile.gated = true;
  return tile;
}

/// Every tile that some kernel is compiled for.
inline constexpr std::array kTiles = {
    Tile{64, 32},           Tile{64, 64},           Tile{128, 64},
    Tile{128, 96},          Tile{128, 128},         Tile{128, 192},
    Tile{128, 256},         ping_pong(128, 128),    ping_pong(128, 160),
    scaled(64, 32),         scaled(64, 64),         scaled(64, 128, 8192),
    scaled(128, 64),        scaled(128, 96),        scaled(128, 128),
    scaled(128, 128, 8192), scaled(128, 192, 6144), scaled(128, 256, 8192),
    gated({128, 192}),      gated({128, 256}),      gated(ping_pong(128, 128))};

inline constexpr int kMaxStages = 16;
/// The most smem that a CTA can have on Hopper, less 1 KB for its mbarriers.
inline constexpr int kSm90SmemBytes = 226 * 1024;

/// A cluster computes `rows` x `columns` neighbouring tiles, which together are a cluster tile.
/// Each of those tiles has `splits` CTAs, which split K.
struct ClusterShape {
  int rows = 1, columns = 1, splits = 1;

  SPOTWELD_INLINE constexpr int tiles() const { return rows * columns; }
  SPOTWELD_INLINE constexpr int ctas() const { return tiles() * splits; }
};

/// A tile and a cluster shape that plan_tiles() may choose.
struct Candidate {
  int tile;  ///< An index into kTiles.
  ClusterShape cluster;
};

consteval int index_of(const Tile& tile) {
  return static_cast<int>(&kTiles.at(std::ranges::find(kTiles, tile) - kTiles.begin()) -
                          kTiles.begin());
}

/// The candidates for 16-bit operands. They come from a sweep of every tile and cluster over about
/// a hundred model shapes. A candidate belongs here only if it makes the cost model's choices
/// faster.
inline constexpr Candidate kCandidates[] = {
    {index_of({64, 32}), {1, 1, 1}},
    {index_of({64, 32}), {1, 1, 6}},
    {index_of({64, 64}), {1, 1, 1}},
    {index_of({64, 64}), {1, 2, 4}},
    {index_of({128, 64}), {1, 1, 1}},
    {index_of({128, 64}), {1, 4, 1}},
    {index_of({128, 64}), {2, 1, 1}},
    {index_of({128, 96}), {1, 4, 2}},
    {index_of({128, 96}), {2, 2, 1}},
    {index_of({128, 96}), {2, 2, 2}},
    {index_of({128, 128}), {2, 1, 1}},
    {index_of({128, 192}), {1, 1, 1}},
    {index_of({128, 192}), {2, 1, 1}},
    {index_of({128, 256}), {2, 1, 1}},
    {index_of(ping_pong(128, 128)), {1, 2, 1}},
    {index_of(ping_pong(128, 128)), {1, 4, 1}},
    {index_of(ping_pong(128, 128)), {2, 1, 1}},
    {index_of(ping_pong(128, 160)), {2, 1, 1}},
};

/// The candidates for FP8 operands, from a sweep of their own.
inline constexpr Candidate kScaledCandidates[] = {
    {index_of(scaled(64, 32)), {1, 1, 2}},         {index_of(scaled(64, 32)), {1, 1, 3}},
    {index_of(scaled(64, 32)), {1, 1, 8}},         {index_of(scaled(64, 64)), {1, 1, 1}},
    {index_of(scaled(64, 64)), {1, 1, 3}},         {index_of(scaled(64, 64)), {1, 2, 4}},
    {index_of(scaled(64, 128, 8192)), {1, 4, 1}},  {index_of(scaled(128, 64)), {1, 1, 1}},
    {index_of(scaled(128, 64)), {1, 1, 2}},        {index_of(scaled(128, 64)), {1, 2, 1}},
    {index_of(scaled(128, 64)), {1, 4, 1}},        {index_of(scaled(128, 64)), {2, 1, 1}},
    {index_of(scaled(128, 96)), {1, 2, 1}},        {index_of(scaled(128, 128)), {1, 1, 1}},
    {index_of(scaled(128, 128)), {1, 2, 1}},       {index_of(scaled(128, 128)), {2, 1, 1}},
    {index_of(scaled(128, 192, 6144)), {2, 1, 1}}, {index_of(scaled(128, 256, 8192)), {2, 1, 1}},
};

/// The candidates for quantized outputs and users' functors, which are compiled for these few tiles
/// only. Each is a whole number of quantization groups wide, and a warp can stage a group in FP32.
inline constexpr Candidate kWideCandidates[] = {
    {index_of(scaled(64, 128, 8192)), {1, 1, 1}},
    {index_of(scaled(128, 128, 8192)), {1, 1, 1}},
    {index_of(scaled(128, 256, 8192)), {2, 1, 1}},
};

/// The candidates for grouped matmuls: for small, medium and large groups.
inline constexpr Candidate kGroupedCandidates[] = {
    {index_of(scaled(64, 128, 8192)), {1, 1, 1}},
    {index_of(scaled(128, 128)), {1, 1, 1}},
    {index_of(scaled(128, 256, 8192)), {1, 2, 1}},
};

/// The candidates for gated matmuls. One CTA of the cluster loads the gate's rows, and the other
/// those of the up projection.
inline constexpr Candidate kGatedCandidates[] = {
    {index_of(gated({128, 192})), {2, 1, 1}},
    {index_of(gated({128, 256})), {2, 1, 1}},
    {index_of(gated(ping_pong(128, 128))), {2, 1, 1}},
};
static_assert(std::ranges::all_of(kGatedCandidates, [](const Candidate& candidate) {
  return candidate.cluster.rows == 2 && candidate.cluster.ctas() == 2;
}));

/// Everything that the launch of the Hopper kernel needs to know about the chosen candidate.
struct Tiling {
  int tile;  ///< An index into kTiles.
  ClusterShape cluster;
  /// The number of cluster tiles along M and along N.
  std::int64_t cluster_tiles_m, cluster_tiles_n;
  int clusters = 0;  ///< The number of persistent clusters in the grid.
  int band_rows;     ///< The height of a band of TileOrder, in cluster tiles.
  int stages = 0;
  bool prefetches_weight;  ///< Prefetch the weight into L2 while the previous kernel runs.

  constexpr std::int64_t cluster_tiles() const { return cluster_tiles_m * cluster_tiles_n; }

  /// True if no CTA has a second tile, as with split-K. The epilogue then reuses the stages' smem.
  constexpr bool single_wave() const { return clusters == cluster_tiles(); }

  /// Smem holds the stages, then the warps' staging buffers, and then the stages' scales.
  constexpr int staging_offset() const {
    return single_wave() ? 0 : stages * kTiles[tile].stage_bytes();
  }
  constexpr int scales_offset() const {
    const Tile& t = kTiles[tile];
    return stages * t.stage_bytes() + (single_wave() ? 0 : t.consumer_warps() * t.staging_bytes);
  }
  constexpr int smem_bytes() const { return scales_offset() + stages * kTiles[tile].scale_bytes(); }
};

/// Returns nothing if the candidate does not suit the shape or the GPU.
std::optional<Tiling> make_tiling(const Candidate& candidate, const GemmShape& shape,
                                  const gpu::ClusterCapacity& capacity);

/// Picks the candidate that a cost model of an H100 finds fastest. `shape.k` must not be zero.
SPOTWELD_API Tiling plan_tiles(std::span<const Candidate> candidates, const GemmShape& shape,
                               const gpu::ClusterCapacity& capacity);

/// Picks a tile of kWideCandidates. It splits K as the best of kScaledCandidates would, so that
/// every kind of output gets the same accumulator bits.
SPOTWELD_API Tiling plan_wide_tiles(const GemmShape& shape, const gpu::ClusterCapacity& capacity);

/// Picks one of kGatedCandidates, where `shape.n` counts both halves. It returns nothing if a plain
/// matmul and an activation kernel would be faster, or would give other bits by splitting K.
SPOTWELD_API std::optional<Tiling> plan_gated_tiles(const GemmShape& shape,
                                                    const gpu::ClusterCapacity& capacity);

/// The most tiles along M that `groups` groups can need, since each group starts a new tile.
constexpr std::int64_t max_tiles_m(std::int64_t rows, std::int64_t tile_rows, int groups) {
  return std::min(ceil_div(rows, tile_rows) + groups - 1, rows);
}

/// Picks the tiling of a grouped FP8 matmul from the mean size of a group. Only the device knows
/// the offsets, so `cluster_tiles_m` is an upper bound.
Tiling plan_grouped_tiles(const GemmShape& shape, int groups, const gpu::ClusterCapacity& capacity);

/// The tiling of a grouped matmul on a given candidate, which must not split K.
Tiling make_grouped_tiling(const Candidate& candidate, const GemmShape& shape, int groups,
                           const gpu::ClusterCapacity& capacity);

}  // namespace spotweld::gemm
