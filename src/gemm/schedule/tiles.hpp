// The tiles that the Hopper matmul is compiled for, and the clusters that it runs them in.
#pragma once

#include <algorithm>
#include <array>

#include "core/common.hpp"

namespace spotweld::gemm {

/// The depth of a k-tile in the tiled kernels. It is one row of the 128-byte swizzle.
inline constexpr int kTileKBytes = 128;

/// The tile of the output that a CTA of the Hopper kernel computes at a time.
struct Tile {
  int rows, columns;
  /// The weight is the WGMMAs' A operand and x their B operand, so the accumulator holds the tile's
  /// transpose. `rows` is then only a limit, and a Tiling picks any multiple of 8 up to it. That
  /// wastes little on padding, and fills the last wave, whatever M is.
  bool transposed = false;
  int wgmmas = 1;  ///< A consumer takes this many times 64 rows of the A operand.
  /// The two consumers take whole tiles in alternation. Otherwise all share every tile.
  bool ping_pong = false;
  bool scaled = false;       ///< The operands are FP8, and each stage comes with their scales.
  int staging_bytes = 4096;  ///< The size of each consumer warp's epilogue buffer in smem.
  /// The left half of the columns is from the gate's rows of the weight, and the right half from
  /// the same rows of the up projection.
  bool gated = false;
  bool grouped = false;  ///< Each group of the rows of x has its own weight.

  constexpr bool operator==(const Tile&) const = default;

  /// The tile that is stored.
  constexpr Tile output() const {
    Tile tile = *this;
    if (gated) tile.gated = false, tile.columns /= 2, tile.wgmmas /= transposed ? 2 : 1;
    return tile;
  }
  /// The least and the most N of a WGMMA.
  constexpr int min_width() const { return !transposed ? columns : consumers() == 1 ? 8 : 32; }
  constexpr int max_width() const { return transposed ? rows : columns; }
  /// The accumulator's elements in a thread, for each of its WGMMAs. The epilogue takes 16 at once.
  constexpr int wgmma_registers() const { return round_up(max_width() / 2, 16); }
  constexpr int consumer_rows() const { return 64 * wgmmas; }
  /// The number of consumer warpgroups.
  constexpr int consumers() const {
    return ping_pong ? 2 : (transposed ? columns : rows) / consumer_rows();
  }
  constexpr int consumer_warps() const { return 4 * consumers(); }
  /// The CTA's size. The producer gets a whole warpgroup if it has scale loaders beside it, or if
  /// several consumers need the registers that the warpgroup gives up.
  constexpr unsigned threads() const {
    return 32 * (consumer_warps() + (consumers() == 1 && !scaled ? 1 : 4));
  }
  /// The number of consumer warps that work on one tile.
  constexpr int tile_warps() const { return ping_pong ? 4 : consumer_warps(); }
  /// True if the two consumers of an FP8 tile issue each k-tile's WGMMAs in turn.
  constexpr bool takes_turns() const {
    return scaled && !transposed && consumers() == 2 && columns >= 128 && columns <= 192;
  }
  /// True if a warp's staging buffer holds all 16 of its rows as 16-bit values.
  constexpr bool can_stage_whole_tile() const {
    return !ping_pong && staging_bytes >= 32 * columns;
  }
  /// True if the kernel for this tile supports split-K.
  constexpr bool can_split() const {
    return !ping_pong && !gated && !grouped && (transposed || columns <= 128);
  }
  /// True if an SM has the registers for two CTAs.
  constexpr bool fits_two_per_sm() const {
    return consumers() == 1 && (transposed || columns <= 64);
  }
  constexpr int element_bytes() const { return scaled ? 1 : 2; }
  /// The size of StageScales, without its column scales.
  constexpr int scale_bytes() const {
    if (!scaled) return 0;
    return 4 * (transposed ? rows : rows + 8);
  }
};

constexpr Tile transposed(int max_rows, int columns, int wgmmas = 1) {
  return {.rows = max_rows, .columns = columns, .transposed = true, .wgmmas = wgmmas};
}
constexpr Tile ping_pong(Tile tile) {
  tile.ping_pong = true, tile.wgmmas = 2;
  return tile;
}
constexpr Tile scaled(Tile tile, int staging_bytes = 4096) {
  tile.scaled = true, tile.staging_bytes = staging_bytes;
  return tile;
}
constexpr Tile gated(Tile tile) {
  tile.gated = true;
  return tile;
}

constexpr Tile grouped(Tile tile) {
  tile.grouped = true;
  return tile;
}

/// Every tile that some kernel is compiled for.
inline constexpr std::array kTiles = {
    Tile{64, 32},
    Tile{64, 64},
    Tile{128, 96},
    ping_pong({128, 160}),
    transposed(128, 64),
    transposed(256, 128),
    transposed(192, 192),
    ping_pong(transposed(160, 128)),
    gated(transposed(160, 256, 2)),
    gated(ping_pong(transposed(160, 128))),
    scaled({64, 32}),
    scaled({64, 64}),
    scaled({64, 128}, 8192),
    scaled({128, 64}),
    scaled({128, 96}),
    scaled({128, 128}),
    scaled({128, 128}, 8192),
    scaled({128, 160}),
    scaled({128, 192}, 6144),
    scaled({128, 256}),
    scaled(transposed(160, 128)),
    gated(scaled({128, 256})),
    grouped(scaled({64, 128}, 8192)),
    grouped(scaled({128, 128})),
    grouped(scaled({128, 256})),
};

consteval int index_of(const Tile& tile) {
  return static_cast<int>(&kTiles.at(std::ranges::find(kTiles, tile) - kTiles.begin()) -
                          kTiles.begin());
}

/// A cluster computes `rows` x `columns` neighbouring tiles, which together are a cluster tile.
/// Each of those tiles has `splits` CTAs, which split K.
struct ClusterShape {
  int rows = 1, columns = 1, splits = 1;

  SPOTWELD_INLINE constexpr int tiles() const { return rows * columns; }
  SPOTWELD_INLINE constexpr int ctas() const { return tiles() * splits; }
};

inline constexpr int kMaxClusterCtas = 8;

/// A way to run a matmul that plan_tiles() may choose.
struct Candidate {
  int tile;  ///< An index into kTiles.
  ClusterShape cluster;
  /// A CTA takes only half an SM's smem. The other half is for a second CTA, or else lets the next
  /// kernel start early.
  bool shares_sm = false;
};

/// The candidates for 16-bit operands. One belongs here only if it makes the cost model's choices
/// faster, and scripts/fit_tile_model.py proposes them.
inline constexpr Candidate kCandidates[] = {
    {index_of(ping_pong(transposed(160, 128))), {1, 1, 1}},
    {index_of(ping_pong(transposed(160, 128))), {1, 2, 1}},
    {index_of(ping_pong(transposed(160, 128))), {2, 2, 1}},
    {index_of(ping_pong(transposed(160, 128))), {4, 1, 1}},
    {index_of(ping_pong({128, 160})), {1, 1, 1}},
    {index_of(transposed(128, 64)), {1, 4, 1}},
    {index_of(transposed(128, 64)), {1, 4, 2}},
    {index_of(transposed(128, 64)), {2, 1, 1}},
    {index_of(transposed(128, 64)), {2, 1, 3}},
    {index_of(transposed(128, 64)), {2, 2, 2}},
    {index_of(transposed(192, 192)), {1, 1, 1}},
    {index_of(transposed(192, 192)), {1, 2, 1}},
    {index_of(transposed(192, 192)), {2, 1, 1}},
    {index_of(transposed(192, 192)), {2, 1, 2}},
    {index_of(transposed(256, 128)), {1, 1, 1}},
    {index_of(transposed(256, 128)), {1, 2, 1}},
    {index_of(transposed(256, 128)), {1, 4, 1}},
    {index_of(transposed(256, 128)), {2, 1, 1}},
    {index_of(transposed(256, 128)), {2, 1, 3}},
    {index_of(transposed(256, 128)), {2, 2, 2}},
    {index_of({128, 96}), {2, 1, 1}},
    {index_of({128, 96}), {2, 2, 2}},
    {index_of({64, 32}), {1, 1, 1}, true},
    {index_of({64, 32}), {1, 1, 1}},
    {index_of({64, 32}), {1, 1, 3}, true},
    {index_of({64, 32}), {1, 1, 4}, true},
    {index_of({64, 32}), {1, 1, 6}, true},
    {index_of({64, 32}), {1, 1, 8}, true},
    {index_of({64, 64}), {1, 1, 1}},
    {index_of({64, 64}), {1, 1, 3}, true},
    {index_of({64, 64}), {1, 1, 4}, true},
    {index_of({64, 64}), {1, 1, 4}},
    {index_of({64, 64}), {1, 2, 1}},
    {index_of({64, 64}), {1, 4, 1}},
    {index_of({64, 64}), {2, 1, 1}, true},
    {index_of({64, 64}), {2, 1, 1}},
    {index_of({64, 64}), {2, 1, 3}},
    {index_of({64, 64}), {2, 2, 2}},
    {index_of({64, 64}), {4, 1, 1}},
};

/// The candidates for FP8 operands, chosen in the same way.
inline constexpr Candidate kScaledCandidates[] = {
    {index_of(scaled(transposed(160, 128))), {2, 1, 1}},
    {index_of(scaled(transposed(160, 128))), {2, 1, 2}},
    {index_of(scaled({128, 128})), {1, 1, 1}},
    {index_of(scaled({128, 128})), {1, 2, 4}},
    {index_of(scaled({128, 128})), {1, 4, 1}},
    {index_of(scaled({128, 128})), {1, 4, 2}},
    {index_of(scaled({128, 128})), {2, 1, 1}},
    {index_of(scaled({128, 160})), {1, 1, 1}},
    {index_of(scaled({128, 160})), {2, 1, 1}},
    {index_of(scaled({128, 192}, 6144)), {1, 1, 1}},
    {index_of(scaled({128, 192}, 6144)), {2, 1, 1}},
    {index_of(scaled({128, 256})), {1, 1, 1}},
    {index_of(scaled({128, 64})), {1, 1, 1}},
    {index_of(scaled({128, 64})), {1, 2, 1}},
    {index_of(scaled({128, 64})), {1, 2, 4}},
    {index_of(scaled({128, 64})), {1, 4, 1}},
    {index_of(scaled({128, 64})), {1, 4, 2}},
    {index_of(scaled({128, 64})), {2, 1, 1}},
    {index_of(scaled({128, 96})), {1, 2, 1}},
    {index_of(scaled({128, 96})), {1, 2, 4}},
    {index_of(scaled({128, 96})), {1, 4, 1}},
    {index_of(scaled({128, 96})), {1, 4, 2}},
    {index_of(scaled({128, 96})), {2, 1, 1}},
    {index_of(scaled({128, 96})), {2, 2, 2}},
    {index_of(scaled({64, 32})), {1, 1, 1}, true},
    {index_of(scaled({64, 32})), {1, 1, 2}, true},
    {index_of(scaled({64, 32})), {1, 1, 3}, true},
    {index_of(scaled({64, 32})), {1, 1, 4}, true},
    {index_of(scaled({64, 32})), {1, 1, 6}, true},
    {index_of(scaled({64, 32})), {1, 1, 8}, true},
    {index_of(scaled({64, 32})), {1, 4, 1}, true},
    {index_of(scaled({64, 32})), {1, 4, 1}},
    {index_of(scaled({64, 64})), {1, 1, 1}, true},
    {index_of(scaled({64, 64})), {1, 1, 3}, true},
    {index_of(scaled({64, 64})), {2, 1, 1}},
    {index_of(scaled({64, 64})), {2, 1, 3}, true},
};

/// The candidates for quantized outputs and users' functors, which are compiled for these few tiles
/// only. Each is a whole number of quantization groups wide. In all but the last a warp can stage a
/// group in FP32, as it must if TMA cannot store a quantized output.
inline constexpr Candidate kWideCandidates[] = {
    {index_of(scaled({64, 128}, 8192)), {1, 1, 1}},
    {index_of(scaled({128, 128}, 8192)), {1, 1, 1}},
    {index_of(scaled({128, 256})), {1, 1, 1}},
};

/// The candidates for grouped matmuls: for small, medium, large and very large groups.
inline constexpr Candidate kGroupedCandidates[] = {
    {index_of(grouped(scaled({64, 128}, 8192))), {1, 1, 1}},
    {index_of(grouped(scaled({128, 128}))), {1, 1, 1}},
    {index_of(grouped(scaled({128, 256}))), {1, 1, 1}},
    {index_of(grouped(scaled({128, 256}))), {1, 2, 1}},
};

/// The candidates for gated matmuls. Their clusters have one row, as a CTA loads both its halves of
/// the weight itself.
inline constexpr Candidate kGatedCandidates[] = {
    {index_of(gated(ping_pong(transposed(160, 128)))), {1, 1, 1}},
    {index_of(gated(ping_pong(transposed(160, 128)))), {1, 2, 1}},
    {index_of(gated(ping_pong(transposed(160, 128)))), {1, 4, 1}},
    {index_of(gated(transposed(160, 256, 2))), {1, 1, 1}},
};

/// The candidates for gated FP8 matmuls, whose output is one quantization group wide.
inline constexpr Candidate kGatedScaledCandidates[] = {
    {index_of(gated(scaled({128, 256}))), {1, 1, 1}},
};

}  // namespace spotweld::gemm
