#include "gemm/schedule/tiling.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

namespace spotweld::gemm {
namespace {

/// Its matmul is bound by latency, and gains if all of it is prefetched. A larger one loses.
bool is_small_weight(std::int64_t n, std::int64_t row_bytes) { return n * row_bytes <= 5'000'000; }

std::int64_t steps_of(const Tile& tile, const GemmShape& shape) {
  return ceil_div(shape.k * tile.value_bytes(), kStepBytes);
}

/// Its blocks take only half an SM each, as the next kernel's would find none to start
/// early on.
bool makes_way(const Tiling& tiling, int sm_count) {
  const Tile& tile = kTiles[tiling.tile];
  return tile.scaled && tile.is_light() && tiling.single_pass() && tiling.cluster.tiles() == 1 &&
         2 * tiling.clusters * tiling.cluster.blocks() > sm_count;
}

/// In microseconds. They are fitted to the sweeps behind the candidates, where a choice by them is
/// typically within a few percent of the best.
struct Costs {
  float tensor_cores;  ///< For an output in a step.
  float step, line;    ///< Of going round the ring.
  float l2_byte, memory_byte, byte_read_again;
  float output, joining, output_joined;
  float sharing, making_way;
};

constexpr Costs kHalfCosts = {
    .tensor_cores = 1.969e-5F,
    .step = 0.1063F,
    .line = 0.105e-3F,
    .l2_byte = 1 / 12.3e6F,
    .memory_byte = 1 / 2.938e6F,
    .byte_read_again = 0.139e-7F,
    .output = 0.453e-4F,
    .joining = 0.328F,
    .output_joined = 1.146e-4F,
    .sharing = 0.272F,
    .making_way = 0,
};
constexpr Costs kScaledCosts = {
    .tensor_cores = 1.499e-5F,
    .step = 0.047F,
    .line = 0.826e-3F,
    .l2_byte = 1 / 15.41e6F,
    .memory_byte = 1 / 3.349e6F,
    .byte_read_again = 1.027e-7F,
    .output = 0.889e-4F,
    .joining = 0.36F,
    .output_joined = 2.68e-4F,
    .sharing = 0.634F,
    .making_way = -0.566F,
};

/// Less a constant.
float microseconds(const Tiling& tiling, const GemmShape& shape, int sm_count) {
  const Tile& tile = kTiles[tiling.tile];
  const ClusterShape& cluster = tiling.cluster;
  const Costs& cost = tile.scaled ? kScaledCosts : kHalfCosts;
  const auto as_float = [](auto value) { return static_cast<float>(value); };
  const float m = as_float(shape.m), n = as_float(shape.n);
  const float row_bytes = as_float(shape.k * tile.value_bytes());
  const float rows = as_float(tile.rows), columns = as_float(tile.columns);
  const float real_rows = std::min(rows, m);
  const float waves = as_float(ceil_div(tiling.positions(), tiling.clusters));
  const float steps = as_float(ceil_div(steps_of(tile, shape), cluster.splits));
  const float crowding = as_float(ceil_div(tiling.clusters * cluster.blocks(), sm_count));
  const float l2_lines = as_float(tiling.positions() * cluster.blocks()) * steps *
                         (real_rows / as_float(cluster.columns) + columns / as_float(cluster.rows));

  // These overlap, so the slowest counts most.
  const float tensor_cores = waves * steps * crowding * rows * columns * cost.tensor_cores;
  const float ring = waves * steps * crowding * (cost.step + (rows + columns) * cost.line);
  const float l2 = l2_lines * kStepBytes * cost.l2_byte;
  const float memory = ((m + n) * row_bytes + 2 * m * n) * cost.memory_byte;
  const auto fourth = [](double time) { return time * time * time * time; };
  const float main_loop = as_float(
      std::sqrt(std::sqrt(fourth(tensor_cores) + fourth(ring) + fourth(l2) + fourth(memory))));

  const float output = (tile.ping_pong ? 1 : waves) * rows * columns * cost.output;
  const float joining =
      cluster.splits > 1 ? cost.joining + real_rows * columns * cost.output_joined : 0;
  const float sharing = cluster.tiles() > 1 ? cost.sharing : 0;
  const float making_way = makes_way(tiling, sm_count) ? cost.making_way : 0;
  // An operand costs more if several clusters read it, so a pair should share the larger one.
  const float rows_read_again =
      m - m / as_float(tiling.positions_across) + n - n / as_float(tiling.positions_down);
  const float rereading = rows_read_again * row_bytes * cost.byte_read_again / waves;
  return main_loop + output + joining + sharing + making_way + rereading;
}

/// As many as fit, if so many blocks share an SM.
int stages_for(Tiling tiling, int neighbours) {
  constexpr int kOverheadBytes = 2048;  // A block's barriers, and what CUDA reserves for it.
  const Tile& tile = kTiles[tiling.tile];
  const int share = (kHopperSharedBytes + kOverheadBytes) / neighbours - kOverheadBytes;
  tiling.stages = 0;
  return std::min((share - tiling.shared_bytes()) / (tile.stage_bytes() + tile.scale_bytes()),
                  kMaxStages);
}

/// With as many clusters as there is `room` for, and as many stages as each block has room for.
Tiling fill(const Candidate& candidate, const GemmShape& shape, std::int64_t positions_down,
            std::int64_t room) {
  constexpr int kBandRows = 2048;
  const Tile& tile = kTiles[candidate.tile];
  const ClusterShape& cluster = candidate.cluster;
  Tiling tiling{
      .tile = candidate.tile,
      .cluster = cluster,
      .positions_down = positions_down,
      .positions_across = ceil_div(shape.n, tile.columns * cluster.columns),
      .band_rows = kBandRows / (tile.rows * cluster.rows),
      .prefetches_weight = !tile.scaled && shape.m <= 256 && is_small_weight(shape.n, 2 * shape.k)};
  tiling.clusters = static_cast<int>(std::min(tiling.positions(), room));
  tiling.stages = stages_for(tiling, 1);
  return tiling;
}

std::int64_t rows_of(const Candidate& candidate) {
  return std::int64_t{kTiles[candidate.tile].rows} * candidate.cluster.rows;
}

}  // namespace

SkinnyPlan plan_skinny(std::int64_t n, std::int64_t k, int value_bytes, int sm_count) {
  const auto spans =
      static_cast<int>(std::clamp<std::int64_t>(ceil_div(k * value_bytes, kSpanBytes), 1, 64));
  const auto blocks_each = [&](int groups) { return ceil_div(n, 8 * groups * sm_count); };
  // Two groups share their loads of x. One spreads a narrow weight further, which pays less often
  // for FP8, whose x has to be widened too.
  const int groups = blocks_each(1) <= value_bytes ? 1 : 2;
  // The most with which all blocks run at once. If they cannot, each warp gets about four spans.
  const auto at_once = static_cast<int>(kSkinnyWarps / blocks_each(groups));
  const int warps = at_once >= 2 ? at_once : std::clamp(spans / 4, 2, 8);
  return {groups, std::min(warps, spans), (is_small_weight(n, k * value_bytes) ? 8 : 2) * groups};
}

std::optional<Tiling> lay_out(const Candidate& candidate, const GemmShape& shape,
                              const gpu::ClusterCapacity& capacity) {
  const Tile& tile = kTiles[candidate.tile];
  const ClusterShape& cluster = candidate.cluster;
  // Such blocks are done so soon that two share an SM.
  const bool doubles_up = tile.is_light() && cluster.splits >= 4;
  const int room = capacity[cluster.blocks()] * (doubles_up ? 2 : 1);
  if (room == 0 || shape.m <= rows_of(candidate) - tile.rows) return std::nullopt;
  Tiling tiling = fill(candidate, shape, ceil_div(shape.m, rows_of(candidate)), room);
  if (doubles_up || makes_way(tiling, capacity[1])) tiling.stages = stages_for(tiling, 2);
  if (cluster.splits > 1 && (!tiling.single_pass() || steps_of(tile, shape) < cluster.splits)) {
    return std::nullopt;
  }
  return tiling;
}

Tiling plan_tiles(std::span<const Candidate> candidates, const GemmShape& shape,
                  const gpu::ClusterCapacity& capacity) {
  Tiling best = {};
  float least = std::numeric_limits<float>::infinity();
  for (const Candidate& candidate : candidates) {
    const std::optional<Tiling> tiling = lay_out(candidate, shape, capacity);
    if (!tiling) continue;
    const float time = microseconds(*tiling, shape, capacity[1]);
    if (time < least) best = *tiling, least = time;
  }
  return best;
}

Tiling plan_wide_tiles(const GemmShape& shape, const gpu::ClusterCapacity& capacity) {
  const int splits = plan_tiles(kScaledCandidates, shape, capacity).cluster.splits;
  if (splits == 1) return plan_tiles(kWideCandidates, shape, capacity);
  const Candidate candidate{kWideCandidates[shape.m > 64].tile, {.splits = splits}};
  return fill(candidate, shape, ceil_div(shape.m, rows_of(candidate)),
              std::numeric_limits<int>::max());
}

Tiling lay_out_groups(const Candidate& candidate, const GemmShape& shape, int groups,
                      const gpu::ClusterCapacity& capacity) {
  return fill(candidate, shape, most_tiles_down(shape.m, rows_of(candidate), groups),
              capacity[candidate.cluster.blocks()]);
}

Tiling plan_grouped_tiles(const GemmShape& shape, int groups,
                          const gpu::ClusterCapacity& capacity) {
  const std::int64_t usual_rows = shape.m / groups;
  const int size = usual_rows <= 40 ? 0 : usual_rows < 192 || capacity[2] == 0 ? 1 : 2;
  return lay_out_groups(kGroupedCandidates[size], shape, groups, capacity);
}

}  // namespace spotweld::gemm
