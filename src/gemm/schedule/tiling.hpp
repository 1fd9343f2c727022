// How a matmul is cut up. These are pure functions of the shape and the GPU's size.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "gemm/gemm_params.hpp"

namespace spotweld::gemm {

/// The tile kernels go along K in steps of this much of a row, which is one line of shared memory.
inline constexpr int kStepBytes = 128;

/// How much of each row a warp of the skinny kernels loads at once.
inline constexpr int kSpanBytes = 256;

/// So many of their warps fit on an SM.
inline constexpr int kSkinnyWarps = 16;

struct SkinnyPlan {
  int groups;  ///< Of 8 weight rows in a block: 1 or 2.
  int warps;   ///< They split K, so this fixes the bits of the result.
  /// Of a block's, to request from L2 while the previous kernel ends. Part of a weight is taken as
  /// whole rows, and not the start of each, so that the rest keeps memory busy from first to last.
  int prefetched_rows;
};

/// It does not depend on the number of rows, which is why their bits do not.
SPOTWELD_API SkinnyPlan plan_skinny(std::int64_t n, std::int64_t k, int value_bytes, int sm_count);

/// What a block of the Hopper kernel computes at a time.
struct Tile {
  int rows, columns;
  /// Its two consumers take whole tiles in turn, so that one multiplies while the other finishes.
  /// Otherwise each has 64 rows of every tile.
  bool ping_pong = false;
  bool scaled = false;       ///< The operands are FP8, and each stage comes with their scales.
  int staging_bytes = 4096;  ///< Shared memory in which a consumer warp gathers its output.

  constexpr bool operator==(const Tile&) const = default;

  /// Warpgroups that multiply.
  constexpr int consumers() const { return rows / 64; }
  constexpr int consumer_rows() const { return ping_pong ? rows : 64; }
  constexpr int consumer_warps() const { return 4 * consumers(); }
  /// Those that work on one tile.
  constexpr int tile_warps() const { return ping_pong ? 4 : consumer_warps(); }
  /// In 16 bits.
  constexpr bool stages_whole_output() const { return !ping_pong && staging_bytes >= 32 * columns; }
  /// A cluster may divide its K.
  constexpr bool can_split() const { return !ping_pong && columns <= 128; }
  /// The registers of two blocks fit on an SM.
  constexpr bool is_light() const { return rows * columns <= 64 * 64; }
  constexpr int value_bytes() const { return scaled ? 1 : 2; }
  constexpr int stage_bytes() const { return (rows + columns) * kStepBytes; }
  /// Of a StageScales.
  constexpr int scale_bytes() const { return scaled ? 4 * (rows + columns + 8) : 0; }
};

constexpr Tile ping_pong(int rows, int columns) { return {rows, columns, true}; }
constexpr Tile scaled(int rows, int columns, int staging_bytes = 4096) {
  return {rows, columns, false, true, staging_bytes};
}

inline constexpr std::array kTiles = {
    Tile{64, 32},           Tile{64, 64},          Tile{128, 64},    Tile{128, 96},
    Tile{128, 128},         Tile{128, 192},        Tile{128, 256},   ping_pong(128, 128),
    ping_pong(128, 160),    scaled(64, 32),        scaled(64, 64),   scaled(64, 128, 8192),
    scaled(128, 64),        scaled(128, 96),       scaled(128, 128), scaled(128, 128, 8192),
    scaled(128, 192, 6144), scaled(128, 256, 8192)};

inline constexpr int kMaxStages = 16;
/// What a block can have on Hopper, less a KB for its barriers.
inline constexpr int kHopperSharedBytes = 226 * 1024;

/// The blocks that work together. Neighbouring tiles share the loads of their common operand, and
/// the blocks of one tile divide K.
struct ClusterShape {
  int rows = 1, columns = 1, splits = 1;

  SPOTWELD_INLINE constexpr int tiles() const { return rows * columns; }
  SPOTWELD_INLINE constexpr int blocks() const { return tiles() * splits; }
};

struct Candidate {
  int tile;  ///< In kTiles.
  ClusterShape cluster;
};

consteval int index_of(const Tile& tile) {
  return static_cast<int>(&kTiles.at(std::ranges::find(kTiles, tile) - kTiles.begin()) -
                          kTiles.begin());
}

/// Those that earned a place in a sweep of every tile and cluster over a hundred model shapes.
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

/// The same for FP8.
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

/// For the outputs that are built for few tiles. A warp can stage a whole strip of 128 columns.
inline constexpr Candidate kWideCandidates[] = {
    {index_of(scaled(64, 128, 8192)), {1, 1, 1}},
    {index_of(scaled(128, 128, 8192)), {1, 1, 1}},
    {index_of(scaled(128, 256, 8192)), {2, 1, 1}},
};

/// For groups of a few rows, of some more, and of many.
inline constexpr Candidate kGroupedCandidates[] = {
    {index_of(scaled(64, 128, 8192)), {1, 1, 1}},
    {index_of(scaled(128, 128)), {1, 1, 1}},
    {index_of(scaled(128, 256, 8192)), {1, 2, 1}},
};

struct Tiling {
  int tile;  ///< In kTiles.
  ClusterShape cluster;
  /// The cluster's tiles fit into the output this many times, down and across.
  std::int64_t positions_down, positions_across;
  int clusters = 0;  ///< Each takes position after position.
  int band_rows;     ///< Of positions. See TileOrder.
  int stages = 0;
  bool prefetches_weight;  ///< All of it is requested from L2 while the previous kernel runs.

  constexpr std::int64_t positions() const { return positions_down * positions_across; }

  /// No block has a second tile, so the output can pass through the stages once they are spent.
  /// This holds wherever K is split.
  constexpr bool single_pass() const { return clusters == positions(); }

  /// Shared memory has the stages, then the warps' staging, and then the stages' scales.
  constexpr int staging_offset() const {
    return single_pass() ? 0 : stages * kTiles[tile].stage_bytes();
  }
  constexpr int scales_offset() const {
    const Tile& t = kTiles[tile];
    return stages * t.stage_bytes() + (single_pass() ? 0 : t.consumer_warps() * t.staging_bytes);
  }
  constexpr int shared_bytes() const {
    return scales_offset() + stages * kTiles[tile].scale_bytes();
  }
};

/// Nothing if the candidate does not apply to the shape or the GPU.
std::optional<Tiling> lay_out(const Candidate& candidate, const GemmShape& shape,
                              const gpu::ClusterCapacity& capacity);

/// The fastest by a model of an H100. `shape.k` is not zero.
SPOTWELD_API Tiling plan_tiles(std::span<const Candidate> candidates, const GemmShape& shape,
                               const gpu::ClusterCapacity& capacity);

/// On a tile of kWideCandidates. It splits K as the best of kScaledCandidates does, and so gives
/// the same sums.
SPOTWELD_API Tiling plan_wide_tiles(const GemmShape& shape, const gpu::ClusterCapacity& capacity);

/// If rows are cut into groups, each of which starts a new tile.
constexpr std::int64_t most_tiles_down(std::int64_t rows, std::int64_t tile_rows, int groups) {
  return std::min(ceil_div(rows, tile_rows) + groups - 1, rows);
}

/// For FP8 rows that are cut into `groups` at places that only the device knows. Its positions are
/// the most that there can be.
Tiling plan_grouped_tiles(const GemmShape& shape, int groups, const gpu::ClusterCapacity& capacity);

/// The same on a given tile and cluster, which does not split K.
Tiling lay_out_groups(const Candidate& candidate, const GemmShape& shape, int groups,
                      const gpu::ClusterCapacity& capacity);

}  // namespace spotweld::gemm
