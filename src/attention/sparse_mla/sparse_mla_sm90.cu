// Sparse MLA on Hopper's WGMMA. split_kv.cuh describes the schedule and the rounding.
//
// A CTA is two cooperative warpgroups. It has up to 64 heads, which are the M of a WGMMA, and takes
// its keys in tiles of 128. There is no producer warp and no TMA: the keys are scattered and need
// converting, so they pass through registers. For each tile:
//
//   1. Each warp converts 16 keys to float16 and writes them to shared memory.
//   2. Each warpgroup computes S = Q K^T for its own 64 keys.
//   3. The warpgroups exchange their row maxes, and write P to shared memory.
//   4. Each warpgroup adds P V over all 128 keys to its half of the columns of O. V is the same
//      shared memory as K, read through a transposed descriptor.
//
// The next tile's codes are loading into registers from the end of step 2.
//
// stmatrix permutes the columns within a chunk. Q and K get the same permutation, so S is
// unaffected, and in O it leaves each lane with 16 consecutive columns for vector stores.
#include "attention/sparse_mla/split_kv.cuh"
#include "gpu/fragment.cuh"
#include "gpu/runtime/launch.cuh"
#include "gpu/sm90/tma.cuh"
#include "gpu/sm90/wgmma.cuh"
#include "gpu/weight_prefetch.cuh"

namespace spotweld::dsa {
namespace {

using namespace gpu;

constexpr int kHeads = kWgmmaRows;
constexpr int kWarpgroups = 2;
constexpr int kTileKeys = KvSplits::kTileKeys, kWarpgroupKeys = kTileKeys / kWarpgroups;
constexpr int kChunks = 8;
constexpr int kRowBytes = 2 * kChunkColumns;
static_assert(kTileKeys == kWarps * kMmaRows && kWarpgroupKeys == kChunkColumns);

/// The WGMMA operands. Each is a stack of tiles, 64 float16 wide, with the 128-byte swizzle.
struct SmemOperands {
  std::byte queries[kChunks][kHeads][kRowBytes];
  std::byte latents[kChunks][kTileKeys][kRowBytes];
  std::byte probs[kWarpgroups][kHeads][kRowBytes];
};

/// The values that threads exchange for each head.
struct SmemExchange {
  float score_scales[kHeads], row_maxes[kWarpgroups][kHeads], row_sums[kWarpgroups][kHeads];
};

constexpr int kMaxSmemBytes = sizeof(SmemOperands) + KvSplits::kMaxKeys * sizeof(std::byte*);
// The static shared memory is padded to the operands' alignment.
static_assert(kMaxSmemBytes + round_up(sizeof(SmemExchange), 1024) <= 227 * 1024);

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
/// One thread's share of the mainloop and the epilogue. In both accumulators, lane 4 g + j of a
/// warpgroup's warp w has heads 16 w + g and 16 w + g + 8.
class Mainloop {
 public:
  __device__ __forceinline__ Mainloop(const WorkTile& work, SmemOperands& operands,
                                      SmemExchange& exchange)
      : work_(work), operands_(operands), exchange_(exchange), warp_(warp_uniform(warp_id())) {}

  /// The head whose query this thread's quad loads.
  __device__ static unsigned query_head() { return threadIdx.x / 4; }

  /// Writes Q to shared memory. All threads of the CTA must call this.
  __device__ __forceinline__ void stage_query(const QueryFragment<kChunks>& query) const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) store_rows(operands_.queries[i][8 * warp_], query.chunks[i]);
    if (lane_id() % 4 == 0) exchange_.score_scales[query_head()] = query.score_scale;
    tma_store_fence();
    __syncthreads();
  }

  /// Starts loading one half of the columns of the tile that begins at key `first`. The operands
  /// leave L1 so small that it cannot hold the loads of both halves at once.
  __device__ __forceinline__ void fetch(int first, int half) {
    const int key = first + kMmaRows * warp_ + lane_id() / 4;
    const std::byte* entries[] = {work_.entry(key), work_.entry(key + 8)};
#pragma unroll
    for (int i = half * kChunks; i < (half + 1) * kChunks; ++i) {
      codes_[i / 2][i % 2] = work_.fetch(entries[i % 2], i / 2);
    }
  }

  /// Runs the mainloop and the epilogue of one split.
  template <class T>
  __device__ __forceinline__ void run_split(int split) {
    Accumulator acc = {};
    SoftmaxStats stats[2];
#pragma unroll 1
    for (int first = work_.begin(split); first < work_.end(split); first += kTileKeys) {
      const int keys = min(work_.keys() - first, kTileKeys);
      const Floats<2> rescale = online_softmax(gemm_qk(first), stats);
      if (first > work_.begin(split)) acc = scale_rows(acc, rescale);
      fence_operand(acc.data);
      __syncthreads();
      issue_gemm_pv(acc, keys);
      fetch(first + kTileKeys, 1);
      wgmma_wait<0>();
      fence_operand(acc.data);
      __syncthreads();
    }
    epilogue<T>(split, acc, stats);
  }

 private:
  static constexpr int kWarpgroupChunks = kChunks / kWarpgroups;
  static constexpr int kWgmmasPerRow = kRowBytes / kWgmmaKBytes;
  using Scores = Floats<kWarpgroupKeys / 2>;
  using Accumulator = OutAccumulator<kWarpgroupChunks>;

  __device__ unsigned warpgroup() const { return warp_ / 4; }
  __device__ unsigned head(int row) const { return warp_ % 4 * kMmaRows + row * 8 + lane_id() / 4; }

  /// The warp writes eight rows of a swizzled tile, starting at `first`.
  __device__ __forceinline__ static void store_rows(const std::byte* first,
                                                    const HalfFragment& halves) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const unsigned offset = lane_id() % 8 * kRowBytes + (4 * i + lane_id() / 8) * kPackBytes;
      const std::uint32_t* pairs = halves.pairs + 4 * i;
      stmatrix_x4(smem_address(first) + swizzled<kRowBytes>(offset),
                  {pairs[0], pairs[1], pairs[2], pairs[3]});
    }
  }

  __device__ static SmemDescriptor descriptor(const std::byte* first_row) {
    return SmemDescriptor::at(smem_address(first_row));
  }

  /// Converts the warpgroup's keys and returns its masked S, in log2 units. The WGMMAs of two
  /// chunks run while the next two are converted. A warp past the last key leaves stale rows in
  /// shared memory, which is safe: their scores are masked, and issue_gemm_pv() stops before them.
  __device__ __forceinline__ Scores gemm_qk(int first_of_tile) {
    const int first = first_of_tile + warpgroup() * kWarpgroupKeys;
    const bool has_keys = first_of_tile + kMmaRows * warp_ < work_.keys();
    const SmemDescriptor queries = descriptor(operands_.queries[0][0]);
    const SmemDescriptor keys = descriptor(operands_.latents[0][warpgroup() * kWarpgroupKeys]);
    Scores acc_s;
#pragma unroll
    for (int pair = 0; pair < kChunks; pair += 2) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (!has_keys) break;
        store_rows(operands_.latents[pair + i / 2][kMmaRows * warp_ + i % 2 * 8],
                   HalfFragment::of_codes(codes_[pair + i / 2][i % 2]));
      }
      tma_store_fence();
      NamedBarrier{1 + warpgroup(), kWarpgroupThreads}.sync();
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2 * kWgmmasPerRow; ++i) {
        const int chunk = pair + i / kWgmmasPerRow, k_bytes = i % kWgmmasPerRow * kWgmmaKBytes;
        wgmma<__half, kWarpgroupKeys>(
            acc_s.data, queries + (chunk * sizeof operands_.queries[0] + k_bytes),
            keys + (chunk * sizeof operands_.latents[0] + k_bytes), pair + i > 0);
      }
      wgmma_commit();
    }
    fetch(first_of_tile + kTileKeys, 0);
    const unsigned masks[] = {work_.key_mask(first) >> lane_id() % 4 * 2,
                              work_.key_mask(first + kWarpSize) >> lane_id() % 4 * 2};
    const Floats<2> score_scales = {exchange_.score_scales[head(0)],
                                    exchange_.score_scales[head(1)]};
    wgmma_wait<0>();
    fence_operand(acc_s.data);
    return Scores::from([&](int i) {
      const int key = i / 4 * 8 + i % 2;
      return masks[key / kWarpSize] >> key % kWarpSize & 1 ? acc_s[i] * score_scales[row_of(i)]
                                                           : -kInfinity;
    });
  }

  /// Writes the tile's P to shared memory, updates `stats`, and returns the factors that rescale
  /// the accumulator. A row sum covers only the lane's own columns until the epilogue. It adds up
  /// the rounded P, so that it matches what multiplies V. All threads of the CTA must call this.
  __device__ __forceinline__ Floats<2> online_softmax(const Scores& scores,
                                                      SoftmaxStats (&stats)[2]) const {
    const Floats<2> local_max = row_max(scores);
    if (lane_id() % 4 < 2) {
      exchange_.row_maxes[warpgroup()][head(lane_id() % 2)] =
          lane_id() % 2 ? local_max[1] : local_max[0];
    }
    __syncthreads();
    const auto new_max = Floats<2>::from([&](int row) {
      return fmaxf(fmaxf(stats[row].row_max, local_max[row]),
                   exchange_.row_maxes[1 - warpgroup()][head(row)]);
    });
    const auto probs = to_operand_fragment<__half>(
        exp2(Scores::from([&](int i) { return scores[i] - new_max[row_of(i)]; })));
    store_fragment(smem_address(operands_.probs[warpgroup()][warp_ % 4 * kMmaRows]), probs);
    tma_store_fence();

    const Floats<2> tile_sum =
        row_sums(Scores::from([&](int i) { return Pack<__half>{probs[i / 8]}.widen()[i % 8]; }));
    return Floats<2>::from([&](int row) {
      const float rescale = exp2_approx(stats[row].row_max - new_max[row]);
      stats[row] = {new_max[row], fmaf(stats[row].row_sum, rescale, tile_sum[row])};
      return rescale;
    });
  }

  /// Issues the WGMMAs of acc += P V over the tile's first `keys` keys, 16 at a time.
  __device__ __forceinline__ void issue_gemm_pv(Accumulator& acc, int keys) const {
    const auto values = TransposedSmemDescriptor::at(
        smem_address(operands_.latents[warpgroup() * kWarpgroupChunks]),
        sizeof operands_.latents[0]);
    unsigned k_block = 0;
#pragma unroll 1
    do {
      const auto probs = descriptor(operands_.probs[k_block / kWgmmasPerRow][0]);
      wgmma_fence();
      wgmma<__half, kWarpgroupChunks * kChunkColumns>(
          acc.data, probs + k_block % kWgmmasPerRow * kWgmmaKBytes, values.advance_k(k_block), 1);
      wgmma_commit();
    } while (++k_block * kMmaRows < keys);
  }

  /// Completes the row sums across the quad and the two warpgroups, then normalizes and stores O.
  template <class T>
  __device__ __forceinline__ void epilogue(int split, const Accumulator& acc,
                                           const SoftmaxStats (&stats)[2]) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float row_sum = lane_sum(stats[row].row_sum, 4);
      if (lane_id() % 4 == 0) exchange_.row_sums[warpgroup()][head(row)] = row_sum;
    }
    __syncthreads();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float row_sum = exchange_.row_sums[0][head(row)] + exchange_.row_sums[1][head(row)];
      const float factor = work_.finish_split(split, head(row), {stats[row].row_max, row_sum},
                                              warpgroup() == 0 && lane_id() % 4 == 0);
      work_.store<T>(split, head(row), warpgroup() * kWarpgroupChunks, acc, row, factor);
    }
    __syncthreads();
  }

  const WorkTile& work_;
  SmemOperands& operands_;
  SmemExchange& exchange_;
  unsigned warp_;
  uint4 codes_[kChunks][2];  ///< The next tile. Lane 4 g + j has its warp's keys g and g + 8.
};
#endif

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    sparse_mla_sm90_kernel(const __grid_constant__ SplitKvParams p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte smem[];
  __shared__ SmemExchange exchange;
  WorkTile work(p, smem + sizeof(SmemOperands));
  Mainloop mainloop(work, *reinterpret_cast<SmemOperands*>(smem), exchange);
  // This kernel never calls pdl_launch_dependents(). Kernels that started early would inherit its
  // shared-memory carveout, and with so little L1 the skinny matmuls after it lose a third of their
  // speed.
  pdl_wait();
  if (blockIdx.x >= p.num_ctas()) return prefetch_weight(p.weight_prefetch, p.num_ctas());

  const auto query = work.fetch_query<T, kChunks>(Mainloop::query_head(), 0);
  work.look_up_keys();
  mainloop.fetch(0, 0), mainloop.fetch(0, 1);
  work.prefetch_from(kTileKeys);
  mainloop.stage_query(query.to_halves());
#pragma unroll 1
  for (int split = 0; split < work.num_splits(); ++split) mainloop.run_split<T>(split);
#endif
}

}  // namespace

void sparse_mla_sm90(const SparseMlaParams& p, const Queue& queue) {
  // CTAs with fewer heads finish sooner, so the heads are halved for as long as the grid, with its
  // prefetch CTAs, fits in one wave.
  const auto fits_one_wave = [&](int heads) {
    return p.page_table.num_tokens * ceil_div(p.heads, heads) * p.splits.count + kMaxPrefetchCtas <=
           queue.sm_count();
  };
  int cta_heads = kHeads;
  while (cta_heads > kMmaRows && fits_one_wave(cta_heads / 2)) cta_heads /= 2;
  const auto params = SplitKvParams::of(p, cta_heads, queue.sm_count());
  const LaunchShape shape{with_prefetch_ctas(params.num_ctas(), p.weight_prefetch, queue), kThreads,
                          sizeof(SmemOperands) + params.key_list_bytes(), kMaxSmemBytes};
  with_half_dtype(p.q.first.dtype,
                  [&]<class T> { launch(sparse_mla_sm90_kernel<T>, shape, queue, params); });
}

}  // namespace spotweld::dsa
