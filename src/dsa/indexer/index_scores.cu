// index_scores on the GPU: score[pool] = scale * sum over heads j of weights[j] * relu(q[j] . pool
// key), all accumulated in FP32.
//
// A warp's task is one token and a range of its pools. The warp keeps the queries of 32 heads in
// registers, as the B operand of mma.sync. Pool keys go from global memory straight into the A
// operand, 32 pools in each iteration. That permutes the channels, which is harmless because the
// queries are loaded in the same way. Consecutive warps have consecutive tokens, so the tokens of
// one sequence share their pools through L1.
//
// Float32, and rows that are unaligned or wider than 128, take a slow SIMT path with one lane for
// each pool.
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
constexpr int kCtasPerSm = 2;
constexpr int kMaxHeadDim = 128;
constexpr int kHeads = 32;
constexpr int kHeadTiles = kHeads / kMmaColumns;
/// The four lanes of a quad share a row, and each loads every fourth Pack.
constexpr int kLanePacks = kMaxHeadDim * 2 / kPackBytes / 4;

struct Params : IndexScoresParams {
  std::uint32_t task_pools;  ///< The pools in one warp's task, a multiple of 32.
  std::int64_t tasks;
};

/// A lane's fragment of one query or one pool key.
struct OperandRow {
  uint4 packs[kLanePacks];

  /// Columns past the width, and all columns of a null row, read as zeros.
  __device__ __forceinline__ static OperandRow load(const std::byte* row, int width) {
    OperandRow fragment;
#pragma unroll
    for (int i = 0; i < kLanePacks; ++i) {
      const int pack = 4 * i + lane_id() % 4;
      const bool inside = row != nullptr && 8 * pack < width;
      fragment.packs[i] = inside ? reinterpret_cast<const uint4*>(row)[pack] : uint4{};
    }
    return fragment;
  }
};

/// The queries and weights of up to 32 indexer heads of one token.
template <class T>
class QueryHeads {
 public:
  __device__ __forceinline__ QueryHeads(const Params& p, std::int64_t t, std::int64_t first) {
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      const std::int64_t head = first + tile * kMmaColumns + lane_id() / 4;
      queries_[tile] = OperandRow::load(head < p.heads ? p.query(t, head).data : nullptr, p.width);
    }
    const std::int64_t head = first + lane_id();
    const float lane_weight = head < p.heads ? value_at(p.weights[t], head) : 0;
    weights_ = Floats<2 * kHeadTiles>::from([&](int i) {
      return __shfl_sync(kFullMask, lane_weight, i / 2 * kMmaColumns + lane_id() % 4 * 2 + i % 2);
    });
  }

  /// Returns these heads' contribution to the scores of 16 pools. Each lane gets the results for
  /// the two pools that its quad loaded, `upper` and `lower`.
  __device__ __forceinline__ Floats<2> score(const OperandRow& upper,
                                             const OperandRow& lower) const {
    Floats<2> totals = {};
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      float acc[4] = {};
#pragma unroll
      for (int i = 0; i < kLanePacks; ++i) {
        mma_packs<T>(acc, upper.packs[i], lower.packs[i], queries_[tile].packs[i]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        totals.data[i / 2] = fmaf(weights_[2 * tile + i % 2], max_or_nan(acc[i], 0), totals[i / 2]);
      }
    }
    return totals.map([](float total) { return lane_sum(total, 4); });
  }

 private:
  OperandRow queries_[kHeadTiles];
  Floats<2 * kHeadTiles> weights_;
};

/// Scores pools `begin` to `end` on the tensor cores. Of every 32 pools, lane 4 g + j looks up and
/// stores number 8 j + g. Returns true if one of the lane's pools is in a page outside the cache.
template <class T>
__device__ __forceinline__ bool score_mma(const Params& p, std::int64_t t, const Token& token,
                                          std::uint32_t begin, std::uint32_t end) {
  const unsigned lane_pool = lane_id() % 4 * 8 + lane_id() / 4;
  const auto look_up = [&](std::uint32_t pool) {
    return reinterpret_cast<std::uintptr_t>(pool < end ? p.pools.find(token, pool).data : nullptr);
  };
  bool out_of_range = false;
#pragma unroll 1
  for (std::int64_t first_head = 0; first_head < p.heads; first_head += kHeads) {
    std::uintptr_t next = look_up(begin + lane_pool);
    std::uintptr_t after_next = look_up(begin + kWarpSize + lane_pool);
    const QueryHeads<T> heads(p, t, first_head);
#pragma unroll 1
    for (std::uint32_t first = begin; first < end; first += kWarpSize) {
      const std::uintptr_t address = next;
      OperandRow pools[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto* row = reinterpret_cast<std::byte*>(__shfl_sync(kFullMask, address, j, 4));
        pools[j] = OperandRow::load(row, p.width);
      }
      // The registers hold only one iteration's pools, so the next iteration's are prefetched into
      // L2. A prefill skips this, as its pools are in L2 already.
      next = after_next;
      if (next != 0 && p.page_table.num_tokens <= kMaxSkinnyRows) {
        prefetch_l2(reinterpret_cast<std::byte*>(next));
        prefetch_l2(reinterpret_cast<std::byte*>(next) + 2 * p.width - 1);
      }
      after_next = look_up(first + 2 * kWarpSize + lane_pool);
      const Floats<2> low = heads.score(pools[0], pools[1]), high = heads.score(pools[2], pools[3]);
      const unsigned j = lane_id() % 4;
      float score = (j == 0 ? low[0] : j == 1 ? low[1] : j == 2 ? high[0] : high[1]) * p.scale;
      if (first + lane_pool >= end) continue;
      if (first_head > 0) score += value_at(p.out[t], first + lane_pool);
      p.put(t, first + lane_pool, address == 0 ? from_bits(kNanBits) : score);
      out_of_range |= address == 0;
    }
  }
  return out_of_range;
}

/// The SIMT counterpart of score_mma().
__device__ bool score_simt(const Params& p, std::int64_t t, const Token& token, std::uint32_t begin,
                           std::uint32_t end) {
  bool out_of_range = false;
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
    out_of_range |= !pool;
  }
  return out_of_range;
}

/// T is the 16-bit input type, or void for the SIMT path.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize, kCtasPerSm)
    index_scores_kernel(const __grid_constant__ Params p) {
  const std::int64_t task = std::int64_t{blockIdx.x} * kWarps + warp_id();
  const std::int64_t t = task % p.page_table.num_tokens;
  const auto begin = static_cast<std::uint32_t>(task / p.page_table.num_tokens * p.task_pools);
  const std::uint32_t end = min(begin + p.task_pools, p.columns);
  pdl_wait();
  // This must follow the wait, because the layer's key_up matmul skips its own (see layer.cpp).
  pdl_launch_dependents();
  if (task >= p.tasks) return;
  const Token token = p.page_table.token(t);
  const std::uint32_t scored_end = max(min(p.pools_to_score(token), end), begin);
  bool out_of_range = token.out_of_range && begin == 0;
  if (scored_end > begin) {
    if constexpr (std::is_void_v<T>) {
      out_of_range = score_simt(p, t, token, begin, scored_end);
    } else {
      out_of_range = score_mma<T>(p, t, token, begin, scored_end);
    }
  }
  if (__any_sync(kFullMask, out_of_range) && lane_id() == 0) p.page_table.report_fault(t);
  if (!p.extent.fills_rest) return;
  for (std::uint32_t pool = scored_end + lane_id(); pool < end; pool += kWarpSize) {
    p.put(t, pool, p.fill_value(token));
  }
}

bool suits_mma(const IndexScoresParams& p) {
  return p.q.first.dtype != DType::kFloat32 && p.heads > 0 && p.width > 0 && p.width % 8 == 0 &&
         p.width <= kMaxHeadDim && p.q.aligned_to(kPackBytes) &&
         p.pools.rows.aligned_to(kPackBytes);
}

}  // namespace

void index_scores_cuda(const IndexScoresParams& p, const Queue& queue) {
  // Each task loads its queries once, so tasks are as long as they can be while every resident warp
  // of the GPU still gets one.
  constexpr std::int64_t kMaxIterations = 32;
  const std::int64_t all_iterations = p.page_table.num_tokens * ceil_div(p.columns, kWarpSize);
  const std::int64_t iterations =
      std::min(ceil_div(all_iterations, kCtasPerSm * kWarps * queue.sm_count()), kMaxIterations);
  const auto task_pools = static_cast<std::uint32_t>(iterations * kWarpSize);
  const Params params{p, task_pools, p.page_table.num_tokens * ceil_div(p.columns, task_pools)};
  const LaunchShape shape{dim3(ceil_div(params.tasks, kWarps)), kWarps * kWarpSize};
  if (!suits_mma(p)) return launch(index_scores_kernel<void>, shape, queue, params);
  with_half_dtype(p.q.first.dtype,
                  [&]<class T> { launch(index_scores_kernel<T>, shape, queue, params); });
}

}  // namespace spotweld::dsa
