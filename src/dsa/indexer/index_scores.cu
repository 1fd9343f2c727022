// index_scores on the GPU: a warp to a run of one token's pools.
//
// The warp keeps the queries of 32 heads in registers, as the columns of mma. Pools go from memory
// straight into its rows, 32 at a time: the order of the channels is free, as long as both agree on
// it. Neighbouring warps have neighbouring tokens, so those of one sequence share pools through L1.
//
// Float32, and rows that are unaligned or wider than 128, take a lane to a pool instead.
#include <algorithm>

#include "dsa/indexer/indexer_params.hpp"
#include "gpu/convert.cuh"
#include "gpu/mma.cuh"
#include "gpu/runtime/launch.cuh"
#include "gpu/warp.cuh"
#include "spotweld/gemm.hpp"

namespace spotweld::dsa {
namespace {

using namespace gpu;

constexpr int kWarps = 4;
constexpr int kBlocksEach = 2;  ///< On an SM.
constexpr int kMaxWidth = 128;
constexpr int kHeads = 32;
constexpr int kHeadTiles = kHeads / kMmaColumns;
/// Four lanes share a row, with every fourth pack each.
constexpr int kLanePacks = kMaxWidth * 2 / kPackBytes / 4;

struct Params : ScoreParams {
  std::uint32_t run_pools;  ///< A multiple of 32.
  std::int64_t tasks;
};

struct LaneRow {
  uint4 packs[kLanePacks];

  /// Zeros past the width, and for a null row.
  __device__ __forceinline__ static LaneRow load(const std::byte* row, int width) {
    LaneRow mine;
#pragma unroll
    for (int i = 0; i < kLanePacks; ++i) {
      const int pack = 4 * i + lane_id() % 4;
      const bool inside = row != nullptr && 8 * pack < width;
      mine.packs[i] = inside ? reinterpret_cast<const uint4*>(row)[pack] : uint4{};
    }
    return mine;
  }
};

/// Up to 32 heads of a token.
template <class T>
class Heads {
 public:
  __device__ __forceinline__ Heads(const Params& p, std::int64_t t, std::int64_t first) {
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      const std::int64_t head = first + tile * kMmaColumns + lane_id() / 4;
      queries_[tile] = LaneRow::load(head < p.heads ? p.query(t, head).data : nullptr, p.width);
    }
    const std::int64_t head = first + lane_id();
    const float mine = head < p.heads ? value_at(p.weights[t], head) : 0;
    weights_ = Floats<2 * kHeadTiles>::from([&](int i) {
      return __shfl_sync(kFullMask, mine, i / 2 * kMmaColumns + lane_id() % 4 * 2 + i % 2);
    });
  }

  /// Their share of the scores of 16 pools. Each lane gets those of the two that it has loaded.
  __device__ __forceinline__ Floats<2> score(const LaneRow& upper, const LaneRow& lower) const {
    Floats<2> totals = {};
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      float dots[4] = {};
#pragma unroll
      for (int i = 0; i < kLanePacks; ++i) {
        mma_packs<T>(dots, upper.packs[i], lower.packs[i], queries_[tile].packs[i]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        totals.data[i / 2] =
            fmaf(weights_[2 * tile + i % 2], max_or_nan(dots[i], 0), totals[i / 2]);
      }
    }
    return totals.map(
        [](float total) { return lane_reduce(total, 4, [](float a, float b) { return a + b; }); });
  }

 private:
  LaneRow queries_[kHeadTiles];
  Floats<2 * kHeadTiles> weights_;
};

/// Lane 4 g + j looks up, and in the end stores, pool 8 j + g of each 32. Returns whether one of
/// the lane's pools has a page outside the cache.
template <class T>
__device__ __forceinline__ bool score_by_mma(const Params& p, std::int64_t t, const Token& token,
                                             std::uint32_t begin, std::uint32_t end) {
  const unsigned mine = lane_id() % 4 * 8 + lane_id() / 4;
  const auto look_up = [&](std::uint32_t pool) {
    return reinterpret_cast<std::uintptr_t>(pool < end ? p.pools.find(token, pool).data : nullptr);
  };
  bool is_lost = false;
#pragma unroll 1
  for (std::int64_t first_head = 0; first_head < p.heads; first_head += kHeads) {
    std::uintptr_t next = look_up(begin + mine), after = look_up(begin + kWarpSize + mine);
    const Heads<T> heads(p, t, first_head);
#pragma unroll 1
    for (std::uint32_t first = begin; first < end; first += kWarpSize) {
      const std::uintptr_t address = next;
      LaneRow pools[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto* row = reinterpret_cast<std::byte*>(__shfl_sync(kFullMask, address, j, 4));
        pools[j] = LaneRow::load(row, p.width);
      }
      // The registers hold only one turn's pools, so L2 gets those of the next. Many tokens
      // are a prompt's, whose pools are there already.
      next = after;
      if (next != 0 && p.tokens.count <= kMaxSkinnyRows) {
        prefetch_l2(reinterpret_cast<std::byte*>(next));
        prefetch_l2(reinterpret_cast<std::byte*>(next) + 2 * p.width - 1);
      }
      after = look_up(first + 2 * kWarpSize + mine);
      const Floats<2> low = heads.score(pools[0], pools[1]), high = heads.score(pools[2], pools[3]);
      const unsigned j = lane_id() % 4;
      float score = (j == 0 ? low[0] : j == 1 ? low[1] : j == 2 ? high[0] : high[1]) * p.scale;
      if (first + mine >= end) continue;
      if (first_head > 0) score += value_at(p.out[t], first + mine);
      p.put(t, first + mine, address == 0 ? from_bits(kNanBits) : score);
      is_lost |= address == 0;
    }
  }
  return is_lost;
}

__device__ bool score_by_lanes(const Params& p, std::int64_t t, const Token& token,
                               std::uint32_t begin, std::uint32_t end) {
  bool is_lost = false;
  for (std::uint32_t index = begin + lane_id(); index < end; index += kWarpSize) {
    const Row pool = p.pools.find(token, index);
    float total = pool ? 0 : from_bits(kNanBits);
    for (std::int64_t head = 0; pool && head < p.heads; ++head) {
      const Row q = p.query(t, head);
      float dot = 0;
      for (std::int64_t i = 0; i < p.width; ++i) dot = fmaf(value_at(q, i), value_at(pool, i), dot);
      total = fmaf(value_at(p.weights[t], head), max_or_nan(dot, 0), total);
    }
    p.put(t, index, total * p.scale);
    is_lost |= !pool;
  }
  return is_lost;
}

/// T is void for a lane to a pool.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize, kBlocksEach)
    index_scores_kernel(const __grid_constant__ Params p) {
  const std::int64_t task = std::int64_t{blockIdx.x} * kWarps + warp_id();
  const std::int64_t t = task % p.tokens.count;
  const auto begin = static_cast<std::uint32_t>(task / p.tokens.count * p.run_pools);
  const std::uint32_t end = min(begin + p.run_pools, p.columns);
  pdl_wait();
  pdl_launch_dependents();  // Not sooner, as a layer's next matmul does not wait.
  if (task >= p.tasks) return;
  const Token token = p.tokens[t];
  const std::uint32_t scored = max(min(p.scored(token), end), begin);
  bool is_lost = token.is_lost && begin == 0;
  if (scored > begin) {
    if constexpr (std::is_void_v<T>) {
      is_lost = score_by_lanes(p, t, token, begin, scored);
    } else {
      is_lost = score_by_mma<T>(p, t, token, begin, scored);
    }
  }
  if (__any_sync(kFullMask, is_lost) && lane_id() == 0) p.tokens.report(t);
  if (!p.extent.fills) return;
  for (std::uint32_t pool = scored + lane_id(); pool < end; pool += kWarpSize) {
    p.put(t, pool, p.filler(token));
  }
}

bool suits_mma(const ScoreParams& p) {
  return p.q.first.dtype != DType::kFloat32 && p.heads > 0 && p.width > 0 && p.width % 8 == 0 &&
         p.width <= kMaxWidth && p.q.aligned_to(kPackBytes) && p.pools.rows.aligned_to(kPackBytes);
}

}  // namespace

void index_scores_cuda(const ScoreParams& p, const Queue& queue) {
  // A run pays for its queries once, so it is as long as leaves every warp of the GPU a task.
  constexpr std::int64_t kMaxTurns = 32;
  const std::int64_t all_turns = p.tokens.count * ceil_div(p.columns, kWarpSize);
  const std::int64_t turns =
      std::min(ceil_div(all_turns, kBlocksEach * kWarps * queue.sm_count()), kMaxTurns);
  const auto run_pools = static_cast<std::uint32_t>(turns * kWarpSize);
  const Params params{p, run_pools, p.tokens.count * ceil_div(p.columns, run_pools)};
  const LaunchShape shape{dim3(ceil_div(params.tasks, kWarps)), kWarps * kWarpSize};
  if (!suits_mma(p)) return launch(index_scores_kernel<void>, shape, queue, params);
  with_half_dtype(p.q.first.dtype,
                  [&]<class T> { launch(index_scores_kernel<T>, shape, queue, params); });
}

}  // namespace spotweld::dsa
