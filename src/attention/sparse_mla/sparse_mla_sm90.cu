// sparse_attention on Hopper's tensor cores. split_kv.cuh has the plan.
//
// A block has up to 64 heads, the rows of a wgmma, and takes its keys 128 at a time. Each warp
// widens 16 of them into shared memory, where they serve as keys and then, transposed, as values.
// Each of the two warpgroups scores its own 64 keys, and then sums half of the columns over all
// 128. Meanwhile the next tile's codes are on their way to the registers.
//
// Within a chunk, shared memory has the columns in the order that stmatrix_x4() gives them. The
// queries and the keys agree on it, and it leaves each lane the sums of 16 neighbouring columns.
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
constexpr int kGroups = 2;
constexpr int kTileKeys = KeySplit::kTileKeys, kGroupKeys = kTileKeys / kGroups;
constexpr int kChunks = 8;
constexpr int kLineBytes = 2 * kChunkColumns;
static_assert(kTileKeys == kWarps * kMmaRows && kGroupKeys == kChunkColumns);

/// Boxes of swizzled() lines.
struct Operands {
  std::byte queries[kChunks][kHeads][kLineBytes];
  std::byte latents[kChunks][kTileKeys][kLineBytes];
  std::byte weights[kGroups][kHeads][kLineBytes];
};

/// What the warpgroups tell each other of a head.
struct Exchange {
  float factors[kHeads], peaks[kGroups][kHeads], masses[kGroups][kHeads];
};

constexpr int kMaxBytes = sizeof(Operands) + KeySplit::kMaxKeys * sizeof(std::byte*);
// The static memory is padded to the operands' alignment.
static_assert(kMaxBytes + round_up(sizeof(Exchange), 1024) <= 227 * 1024);

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
/// One thread. Lane 4 g + j of a warpgroup's warp w has heads 16 w + g and 16 w + g + 8.
class Attender {
 public:
  __device__ __forceinline__ Attender(const Span& span, Operands& operands, Exchange& exchange)
      : span_(span), operands_(operands), exchange_(exchange), warp_(pinned(warp_id())) {}

  /// The head whose query this lane brings.
  __device__ static unsigned query_head() { return threadIdx.x / 4; }

  /// The whole block.
  __device__ __forceinline__ void stage(const Query<kChunks>& query) const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) store_lines(operands_.queries[i][8 * warp_], query.chunks[i]);
    if (lane_id() % 4 == 0) exchange_.factors[query_head()] = query.factor;
    tma_store_fence();
    __syncthreads();
  }

  /// Starts the loads of one half of the columns of the tile from key `first` on. The small L1 has
  /// no room for both at once.
  __device__ __forceinline__ void fetch(int first, int half) {
    const int key = first + kMmaRows * warp_ + lane_id() / 4;
    const std::byte* entries[] = {span_.entry(key), span_.entry(key + 8)};
#pragma unroll
    for (int i = half * kChunks; i < (half + 1) * kChunks; ++i) {
      codes_[i / 2][i % 2] = span_.fetch(entries[i % 2], i / 2);
    }
  }

  template <class T>
  __device__ __forceinline__ void attend(int part) {
    Sums sums = {};
    PartTotal totals[2];
#pragma unroll 1
    for (int first = span_.begin(part); first < span_.end(part); first += kTileKeys) {
      const int keys = min(span_.keys() - first, kTileKeys);
      const Floats<2> kept = weigh(score(first), totals);
      if (first > span_.begin(part)) sums = scale_rows(sums, kept);
      fence_operand(sums.data);
      __syncthreads();
      start_sums(sums, keys);
      fetch(first + kTileKeys, 1);
      wgmma_wait<0>();
      fence_operand(sums.data);
      __syncthreads();
    }
    store<T>(part, sums, totals);
  }

 private:
  static constexpr int kGroupChunks = kChunks / kGroups;
  static constexpr int kLineSteps = kLineBytes / kWgmmaDepthBytes;
  using Scores = Floats<kGroupKeys / 2>;
  using Sums = ChunkSums<kGroupChunks>;

  __device__ unsigned group() const { return warp_ / 4; }
  __device__ unsigned head(int row) const { return warp_ % 4 * kMmaRows + row * 8 + lane_id() / 4; }

  /// The warp fills eight lines, from `first` on.
  __device__ __forceinline__ static void store_lines(const std::byte* first, const Halves& halves) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const unsigned offset = lane_id() % 8 * kLineBytes + (4 * i + lane_id() / 8) * kPackBytes;
      const std::uint32_t* pairs = halves.pairs + 4 * i;
      stmatrix_x4(smem_address(first) + swizzled<kLineBytes>(offset),
                  {pairs[0], pairs[1], pairs[2], pairs[3]});
    }
  }

  __device__ static SmemDescriptor operand(const std::byte* first_line) {
    return SmemDescriptor::at(smem_address(first_line));
  }

  /// Widens the warpgroup's keys. Each two chunks are multiplied while the next are widened. A warp
  /// with no keys leaves its lines as they are: their scores are dropped, and no sum takes them.
  __device__ __forceinline__ Scores score(int first_of_tile) {
    const int first = first_of_tile + group() * kGroupKeys;
    const bool has_keys = first_of_tile + kMmaRows * warp_ < span_.keys();
    const SmemDescriptor queries = operand(operands_.queries[0][0]);
    const SmemDescriptor keys = operand(operands_.latents[0][group() * kGroupKeys]);
    Scores dots;
#pragma unroll
    for (int pair = 0; pair < kChunks; pair += 2) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (!has_keys) break;
        store_lines(operands_.latents[pair + i / 2][kMmaRows * warp_ + i % 2 * 8],
                    Halves::of_codes(codes_[pair + i / 2][i % 2]));
      }
      tma_store_fence();
      NamedBarrier{1 + group(), kWarpgroupThreads}.sync();
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2 * kLineSteps; ++i) {
        const int chunk = pair + i / kLineSteps, depth = i % kLineSteps * kWgmmaDepthBytes;
        wgmma<__half, kGroupKeys>(
            dots.data, queries + (chunk * sizeof operands_.queries[0] + depth),
            keys + (chunk * sizeof operands_.latents[0] + depth), pair + i > 0);
      }
      wgmma_commit();
    }
    fetch(first_of_tile + kTileKeys, 0);
    const unsigned masks[] = {span_.listed(first) >> lane_id() % 4 * 2,
                              span_.listed(first + kWarpSize) >> lane_id() % 4 * 2};
    const Floats<2> factors = {exchange_.factors[head(0)], exchange_.factors[head(1)]};
    wgmma_wait<0>();
    fence_operand(dots.data);
    return Scores::from([&](int i) {
      const int key = i / 4 * 8 + i % 2;
      return masks[key / kWarpSize] >> key % kWarpSize & 1 ? dots[i] * factors[row_of(i)]
                                                           : -kInfinity;
    });
  }

  /// The whole block leaves a tile's weights in shared memory. Returns the factors for the sums so
  /// far. The masses are of the lane's own weights, as they are multiplied.
  __device__ __forceinline__ Floats<2> weigh(const Scores& scores, PartTotal (&totals)[2]) const {
    const Floats<2> own = row_max(scores);
    if (lane_id() % 4 < 2) {
      exchange_.peaks[group()][head(lane_id() % 2)] = lane_id() % 2 ? own[1] : own[0];
    }
    __syncthreads();
    const auto raised = Floats<2>::from([&](int row) {
      return fmaxf(fmaxf(totals[row].peak, own[row]), exchange_.peaks[1 - group()][head(row)]);
    });
    const auto weights = to_operand_fragment<__half>(
        two_to_the(Scores::from([&](int i) { return scores[i] - raised[row_of(i)]; })));
    store_fragment(smem_address(operands_.weights[group()][warp_ % 4 * kMmaRows]), weights);
    tma_store_fence();

    const Floats<2> added =
        row_sums(Scores::from([&](int i) { return Pack<__half>{weights[i / 8]}.widen()[i % 8]; }));
    return Floats<2>::from([&](int row) {
      const float kept = exp2_approx(totals[row].peak - raised[row]);
      totals[row] = {raised[row], fmaf(totals[row].mass, kept, added[row])};
      return kept;
    });
  }

  __device__ __forceinline__ void start_sums(Sums& sums, int keys) const {
    const auto values = TransposedSmemDescriptor::at(
        smem_address(operands_.latents[group() * kGroupChunks]), sizeof operands_.latents[0]);
    unsigned step = 0;
#pragma unroll 1
    do {
      const auto weights = operand(operands_.weights[step / kLineSteps][0]);
      wgmma_fence();
      wgmma<__half, kGroupChunks * kChunkColumns>(
          sums.data, weights + step % kLineSteps * kWgmmaDepthBytes, values.step(step), 1);
      wgmma_commit();
    } while (++step * kMmaRows < keys);
  }

  template <class T>
  __device__ __forceinline__ void store(int part, const Sums& sums,
                                        const PartTotal (&totals)[2]) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float mass = lane_reduce(totals[row].mass, 4, [](float a, float b) { return a + b; });
      if (lane_id() % 4 == 0) exchange_.masses[group()][head(row)] = mass;
    }
    __syncthreads();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float mass = exchange_.masses[0][head(row)] + exchange_.masses[1][head(row)];
      const float factor = span_.finish(part, head(row), {totals[row].peak, mass},
                                        group() == 0 && lane_id() % 4 == 0);
      span_.store<T>(part, head(row), group() * kGroupChunks, sums, row, factor);
    }
    __syncthreads();
  }

  const Span& span_;
  Operands& operands_;
  Exchange& exchange_;
  unsigned warp_;
  uint4 codes_[kChunks][2];  ///< Lane 4 g + j has the warp's keys g and g + 8.
};
#endif

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    attention_kernel(const __grid_constant__ SpanParams p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte memory[];
  __shared__ Exchange exchange;
  Span span(p, memory + sizeof(Operands));
  Attender attender(span, *reinterpret_cast<Operands*>(memory), exchange);
  // It does not release its successor. Kernels that came in early would keep this one's split of
  // shared memory and L1, and with so little L1 the matmuls after it lose a third of their speed.
  pdl_wait();
  if (blockIdx.x >= p.blocks()) return prefetch_weight(p.ahead, p.blocks());

  const auto query = span.fetch_query<T, kChunks>(Attender::query_head(), 0);
  span.list_keys();
  attender.fetch(0, 0), attender.fetch(0, 1);
  span.prefetch_from(kTileKeys);
  attender.stage(query.to_halves());
#pragma unroll 1
  for (int part = 0; part < span.parts(); ++part) attender.attend<T>(part);
#endif
}

}  // namespace

void sparse_attention_hopper(const AttentionParams& p, const Queue& queue) {
  // While the GPU has room for them, blocks with fewer heads start and finish sooner.
  const auto has_room = [&](int heads) {
    return p.tokens.count * ceil_div(p.heads, heads) * p.split.parts + kMaxPrefetchCtas <=
           queue.sm_count();
  };
  int block_heads = kHeads;
  while (block_heads > kMmaRows && has_room(block_heads / 2)) block_heads /= 2;
  const auto params = SpanParams::of(p, block_heads, queue.sm_count());
  const LaunchShape shape{with_prefetch_ctas(params.blocks(), p.ahead, queue), kThreads,
                          sizeof(Operands) + params.list_bytes(), kMaxBytes};
  with_half_dtype(p.q.first.dtype,
                  [&]<class T> { launch(attention_kernel<T>, shape, queue, params); });
}

}  // namespace spotweld::dsa
