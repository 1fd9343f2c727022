// How a matmul is cut up. These are pure functions of the shape and the GPU's size.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "gemm/gemm_params.hpp"

namespace spotweld::gemm {

/// The tile kernels go along K in steps of this much of a row, which is one line of shared memory.
inline constexpr int kStepBytes = 128;

/// The columns of K that a warp of the skinny kernel loads at once.
inline constexpr int kSkinnySpan = 128;

/// How many of its warps fit on a multiprocessor, for blocks of 1 or 2 groups of 8 weight rows.
constexpr int skinny_resident_warps(int groups) { return groups == 1 ? 24 : 16; }

struct SkinnyPlan {
  int groups;
  int warps;  ///< They split K, so this fixes the bits of the result.
  /// Of a block's, to request from L2 while the previous kernel ends. Part of a weight is taken as
  /// whole rows, and not the start of each, so that the rest keeps memory busy from first to last.
  int prefetched_rows;
};

/// It does not depend on the number of rows, which is why their bits do not.
SkinnyPlan plan_skinny(std::int64_t n, std::int64_t k, int multiprocessors);

/// What a block of the Hopper kernel computes at a time.
struct Tile {
  int rows, columns;
  int consumers;  ///< Warpgroups that multiply.
  /// They take whole tiles in turn, so that one multiplies while the other finishes. Otherwise they
  /// divide the rows of each tile.
  bool in_turns = false;

  constexpr int consumer_rows() const { return in_turns ? rows : rows / consumers; }
  constexpr int consumer_warps() const { return 4 * consumers; }
  /// Those that work on one tile.
  constexpr int tile_warps() const { return in_turns ? 4 : consumer_warps(); }
  constexpr int stage_bytes() const { return (rows + columns) * kStepBytes; }
};

inline constexpr bool kInTurns = true;
inline constexpr std::array kTiles = {Tile{64, 32, 1},
                                      Tile{64, 64, 1},
                                      Tile{128, 64, 2},
                                      Tile{128, 96, 2},
                                      Tile{128, 128, 2},
                                      Tile{128, 192, 2},
                                      Tile{128, 256, 2},
                                      Tile{128, 128, 2, kInTurns},
                                      Tile{128, 160, 2, kInTurns}};

/// Shared memory in which a consumer warp gathers its output.
inline constexpr int kWarpStagingBytes = 4096;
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

consteval int tile_of(int rows, int columns, bool in_turns = false) {
  const auto* tile = std::ranges::find_if(kTiles, [&](const Tile& t) {
    return t.rows == rows && t.columns == columns && t.in_turns == in_turns;
  });
  return static_cast<int>(&kTiles.at(tile - kTiles.begin()) - kTiles.begin());
}

/// Those that earned a place in a sweep of every tile and cluster over a hundred model shapes.
inline constexpr Candidate kCandidates[] = {
    {tile_of(64, 32), {1, 1, 1}},
    {tile_of(64, 32), {1, 1, 6}},
    {tile_of(64, 64), {1, 1, 1}},
    {tile_of(64, 64), {1, 2, 4}},
    {tile_of(128, 64), {1, 1, 1}},
    {tile_of(128, 64), {1, 4, 1}},
    {tile_of(128, 64), {2, 1, 1}},
    {tile_of(128, 96), {1, 4, 2}},
    {tile_of(128, 96), {2, 2, 1}},
    {tile_of(128, 96), {2, 2, 2}},
    {tile_of(128, 128), {2, 1, 1}},
    {tile_of(128, 192), {1, 1, 1}},
    {tile_of(128, 192), {2, 1, 1}},
    {tile_of(128, 256), {2, 1, 1}},
    {tile_of(128, 128, kInTurns), {1, 2, 1}},
    {tile_of(128, 128, kInTurns), {1, 4, 1}},
    {tile_of(128, 128, kInTurns), {2, 1, 1}},
    {tile_of(128, 160, kInTurns), {2, 1, 1}},
};

struct Tiling {
  int tile;  ///< In kTiles.
  ClusterShape cluster;
  /// The cluster's tiles fit into the output this many times, down and across.
  std::int64_t positions_down, positions_across;
  int clusters = 0;  ///< Each takes position after position.
  int band_rows;     ///< Of positions. See TileOrder.
  int stages = 0;
  bool prefetches;  ///< The weight is requested from L2 while the previous kernel runs.

  constexpr std::int64_t positions() const { return positions_down * positions_across; }

  /// No block has a second tile, so the output can pass through the stages once they are spent.
  /// This holds wherever K is split.
  constexpr bool single_pass() const { return clusters == positions(); }

  constexpr int shared_bytes() const {
    return stages * kTiles[tile].stage_bytes() +
           (single_pass() ? 0 : kTiles[tile].consumer_warps() * kWarpStagingBytes);
  }
};

/// For 16-bit operands. Nothing if the candidate does not apply to the shape or the GPU.
std::optional<Tiling> lay_out(const Candidate& candidate, const GemmShape& shape,
                              const gpu::ClusterCapacity& capacity);

/// The fastest by a model of an H100. `shape.k` is not zero.
Tiling plan_tiles(const GemmShape& shape, const gpu::ClusterCapacity& capacity);

}  // namespace spotweld::gemm
