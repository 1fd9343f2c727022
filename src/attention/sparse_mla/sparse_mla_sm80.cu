// Sparse MLA on mma.sync, for SM80 and later. split_kv.cuh describes the schedule and the rounding.
//
// A CTA has 16 or 32 heads, and takes its keys in tiles of 32. The warps divide the head dim: warp
// w owns chunk w (64 columns) of Q, of K and of the accumulator of O. So each code goes from global
// memory straight to one lane's registers, is converted to float16 once, and serves as both K and
// V. For each tile:
//
//   1. Each warp computes Q K^T over its own columns, and writes that partial S to shared memory.
//   2. Eight lanes for each head add up the partials, update the online softmax, and write P to
//      shared memory. Meanwhile movmatrix transposes the K fragments into V fragments.
//   3. Each warp rescales its accumulator and adds P V for its own columns.
//
// The next tile's codes are loading during all three steps.
#include "attention/sparse_mla/split_kv.cuh"
#include "gpu/fragment.cuh"
#include "gpu/runtime/launch.cuh"
#include "gpu/weight_prefetch.cuh"

namespace spotweld::dsa {
namespace {

using namespace gpu;

constexpr int kTileKeys = 32;
constexpr int kKeyGroups = kTileKeys / kMmaColumns;

/// What the warps exchange for one tile of keys. The padding avoids bank conflicts.
template <int kHeads>
struct alignas(16) SmemExchange {
  float scores[kWarps][kHeads][kTileKeys + 8];  ///< Each warp's partial S.
  __half probs[kHeads][kTileKeys + 8];
  /// Each head's factor, which rescales the accumulator after a tile or normalizes it at the end.
  float factors[kHeads];
};

/// The online softmax of one head. Eight consecutive lanes share it, with four keys of a tile each.
class OnlineSoftmax {
 public:
  __device__ static unsigned head() { return threadIdx.x / 8; }

  /// Turns a tile's partial scores into P. A clear bit in `key_mask` masks its key.
  template <int kHeads>
  __device__ __forceinline__ void update(SmemExchange<kHeads>& exchange, unsigned key_mask) {
    const int key = threadIdx.x % 8 * 4;
    auto scores = Floats<4>::from([&](int i) { return key_mask >> key >> i & 1 ? 0 : -kInfinity; });
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const auto* partial = reinterpret_cast<const uint4*>(&exchange.scores[warp][head()][key]);
      scores = scores + Pack<float>{*partial}.widen();
    }
    const float new_max = fmaxf(stats_.row_max, lane_max(scores.largest(), 8));
    const float rescale = exp2_approx(stats_.row_max - new_max);
    const Floats<4> probs_fp32 = exp2(scores - scores.all(new_max));
    // The row sum adds up the rounded P, so that it matches what multiplies V.
    const auto probs =
        Pack<__half>::narrow({probs_fp32[0], probs_fp32[1], probs_fp32[2], probs_fp32[3]});
    stats_ = {new_max, fmaf(stats_.row_sum, rescale, probs.widen().part<4>(0).sum())};
    *reinterpret_cast<uint2*>(&exchange.probs[head()][key]) = {probs.bits.x, probs.bits.y};
    if (key == 0) exchange.factors[head()] = rescale;
  }

  __device__ __forceinline__ SoftmaxStats stats() const {
    return {stats_.row_max, lane_sum(stats_.row_sum, 8)};
  }

 private:
  SoftmaxStats stats_;
};

/// A warp's fragments of Q and O for 16 heads. Lane 4 g + j has heads g and g + 8.
struct HeadTile {
  QueryFragment<1> queries[2];
  OutAccumulator<1> acc;

  /// Writes the warp's partial S to the 16 rows of shared memory that start at `rows`.
  template <int kStride>
  __device__ __forceinline__ void gemm_qk(const HalfFragment (&keys)[kKeyGroups],
                                          float (*rows)[kStride]) const {
#pragma unroll
    for (int group = 0; group < kKeyGroups; ++group) {
      float acc_s[4] = {};
#pragma unroll
      for (int i = 0; i < kLaneColumns / 4; ++i) {
        mma_halves(acc_s, queries[0].chunks->k_block(i), queries[1].chunks->k_block(i),
                   keys[group].k_block(i));
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float* pair = &rows[8 * half + lane_id() / 4][8 * group + lane_id() % 4 * 2];
        const float factor = queries[half].score_scale;
        *reinterpret_cast<float2*>(pair) = {acc_s[2 * half] * factor, acc_s[2 * half + 1] * factor};
      }
    }
  }

  /// Multiplies each head's accumulator by its factor, unless all 16 factors are 1.
  __device__ __forceinline__ void rescale(const float* factors) {
    const Floats<2> lane_factors = {factors[lane_id() / 4], factors[lane_id() / 4 + 8]};
    if (!__all_sync(kFullMask, lane_factors[0] == 1 && lane_factors[1] == 1)) {
      acc = scale_rows(acc, lane_factors);
    }
  }

  /// Adds P V to the accumulator. `rows` is P, and `values` are the transposed K fragments.
  template <int kStride>
  __device__ __forceinline__ void gemm_pv(const HalfFragment (&values)[kKeyGroups],
                                          __half (*rows)[kStride]) {
#pragma unroll
    for (int group = 0; group < kKeyGroups; group += 2) {
      const uint4 probs =
          ldmatrix_x4(smem_address(&rows[lane_id() % 16][8 * (group + lane_id() / 16)]));
#pragma unroll
      for (int i = 0; i < kLaneColumns / 2; ++i) {
        mma<__half>(acc.data + 4 * i, probs, {values[group].pairs[i], values[group + 1].pairs[i]});
      }
    }
  }
};

template <class T, int kHeadTiles>
__global__ void __launch_bounds__(kThreads, 3 - kHeadTiles)
    sparse_mla_sm80_kernel(const __grid_constant__ SplitKvParams p) {
  constexpr int kHeads = kHeadTiles * kMmaRows;
  extern __shared__ __align__(16) std::byte smem[];
  auto& exchange = *reinterpret_cast<SmemExchange<kHeads>*>(smem);
  WorkTile work(p, smem + sizeof exchange);
  HeadTile tiles[kHeadTiles];
  const auto for_each_head = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < 2 * kHeadTiles; ++i) visit(tiles[i / 2], i % 2, 8 * i + lane_id() / 4);
  };
  uint4 codes[kKeyGroups];
  // Lane 4 g + j loads keys g, g + 8, g + 16 and g + 24 of the tile.
  const auto fetch = [&](int first) {
#pragma unroll
    for (int i = 0; i < kKeyGroups; ++i) {
      codes[i] = work.fetch(work.entry(first + 8 * i + lane_id() / 4), warp_id());
    }
  };
  pdl_launch_dependents();
  pdl_wait();
  if (blockIdx.x >= p.num_ctas()) return prefetch_weight(p.weight_prefetch, p.num_ctas());

  work.look_up_keys();
  fetch(0);
  work.prefetch_from(kTileKeys);
  for_each_head([&](HeadTile& tile, int half, unsigned head) {
    tile.queries[half] = work.fetch_query<T, 1>(head, warp_id()).to_halves();
  });

  const bool has_head = OnlineSoftmax::head() < kHeads;
  const auto attend_to_tile = [&](int first, OnlineSoftmax& softmax) {
    HalfFragment latents[kKeyGroups];
#pragma unroll
    for (int i = 0; i < kKeyGroups; ++i) latents[i] = HalfFragment::of_codes(codes[i]);
    if (first + kTileKeys < work.keys()) fetch(first + kTileKeys);
#pragma unroll
    for (int i = 0; i < kHeadTiles; ++i) {
      tiles[i].gemm_qk(latents, exchange.scores[warp_id()] + i * kMmaRows);
    }
    const unsigned key_mask = work.key_mask(first);
    __syncthreads();
    if (has_head) softmax.update(exchange, key_mask);
#pragma unroll
    for (HalfFragment& group : latents) {
#pragma unroll
      for (std::uint32_t& pair : group.pairs) pair = movmatrix_trans(pair);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kHeadTiles; ++i) {
      tiles[i].rescale(exchange.factors + i * kMmaRows);
      tiles[i].gemm_pv(latents, exchange.probs + i * kMmaRows);
    }
  };

#pragma unroll 1
  for (int split = 0; split < work.num_splits(); ++split) {
    OnlineSoftmax softmax;
#pragma unroll
    for (HeadTile& tile : tiles) tile.acc = {};
#pragma unroll 1
    for (int first = work.begin(split); first < work.end(split); first += kTileKeys) {
      attend_to_tile(first, softmax);
    }

    const SoftmaxStats stats = softmax.stats();
    __syncthreads();
    if (has_head && threadIdx.x % 8 == 0) {
      exchange.factors[softmax.head()] = work.finish_split(split, softmax.head(), stats, true);
    }
    __syncthreads();
    for_each_head([&](const HeadTile& tile, int half, unsigned head) {
      work.store<T>(split, head, warp_id(), tile.acc, half, exchange.factors[head]);
    });
  }
}

template <int kHeadTiles>
void launch_head_tiles(const SparseMlaParams& p, const Queue& queue) {
  const auto params =
      SplitKvParams::of(p, kHeadTiles * kMmaRows, (3 - kHeadTiles) * queue.sm_count());
  const std::size_t smem_bytes =
      sizeof(SmemExchange<kHeadTiles * kMmaRows>) + params.key_list_bytes();
  with_half_dtype(p.q.first.dtype, [&]<class T> {
    launch(sparse_mla_sm80_kernel<T, kHeadTiles>,
           {with_prefetch_ctas(params.num_ctas(), p.weight_prefetch, queue), kThreads, smem_bytes},
           queue, params);
  });
}

}  // namespace

void sparse_mla_sm80(const SparseMlaParams& p, const Queue& queue) {
  // CTAs of 32 heads load and convert each code half as often as CTAs of 16, but there are half as
  // many. They pay off once the narrow ones would need more than one wave.
  const std::int64_t narrow_ctas =
      p.page_table.num_tokens * ceil_div(p.heads, kMmaRows) * p.splits.count;
  const bool wide = p.heads > kMmaRows && narrow_ctas > 2 * queue.sm_count();
  (wide ? launch_head_tiles<2> : launch_head_tiles<1>)(p, queue);
}

}  // namespace spotweld::dsa
