// sparse_attention on the tensor cores that every GPU has. split_kv.cuh has the plan.
//
// A block has 16 or 32 heads, and takes its keys 32 at a time. Each warp owns a chunk of the
// columns: of the queries, of the keys and of the sums. So a code goes from memory to one lane's
// registers, is widened once, and serves as key and, transposed, as value. Only the warps' shares
// of the scores, and the weights made of them, pass through shared memory.
#include "attention/sparse_mla/split_kv.cuh"
#include "gpu/fragment.cuh"
#include "gpu/runtime/launch.cuh"
#include "gpu/weight_prefetch.cuh"

namespace spotweld::dsa {
namespace {

using namespace gpu;

constexpr int kTileKeys = 32;
constexpr int kKeyGroups = kTileKeys / kMmaColumns;

/// What a block's warps pass each other for a tile. The padding avoids bank conflicts.
template <int kHeads>
struct alignas(16) Exchange {
  float scores[kWarps][kHeads][kTileKeys + 8];  ///< Over each warp's columns.
  __half weights[kHeads][kTileKeys + 8];
  float factors[kHeads];  ///< For the sums so far.
};

/// The softmax of one head, kept by eight neighbouring lanes that have four keys of each tile.
class RunningSoftmax {
 public:
  __device__ static unsigned head() { return threadIdx.x / 8; }

  /// Turns a tile's scores into weights. `listed` has a bit for each key that counts.
  template <int kHeads>
  __device__ __forceinline__ void add(Exchange<kHeads>& exchange, unsigned listed) {
    const int key = threadIdx.x % 8 * 4;
    auto scores = Floats<4>::from([&](int i) { return listed >> key >> i & 1 ? 0 : -kInfinity; });
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const auto* share = reinterpret_cast<const uint4*>(&exchange.scores[warp][head()][key]);
      scores = scores + Pack<float>{*share}.widen();
    }
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    const float raised = larger(total_.peak, lane_reduce(scores.largest(), 8, larger));
    const float kept = exp2_approx(total_.peak - raised);
    const Floats<4> exact = two_to_the(scores - scores.all(raised));
    // The mass is of the weights as they are multiplied.
    const auto weights = Pack<__half>::narrow({exact[0], exact[1], exact[2], exact[3]});
    total_ = {raised, fmaf(total_.mass, kept, weights.widen().part<4>(0).sum())};
    *reinterpret_cast<uint2*>(&exchange.weights[head()][key]) = {weights.bits.x, weights.bits.y};
    if (key == 0) exchange.factors[head()] = kept;
  }

  __device__ __forceinline__ PartTotal total() const {
    return {total_.peak, lane_reduce(total_.mass, 8, [](float a, float b) { return a + b; })};
  }

 private:
  PartTotal total_;
};

/// A warp's chunk of 16 heads. Lane 4 g + j has heads g and g + 8.
struct HeadTile {
  Query<1> queries[2];
  ChunkSums<1> sums;

  /// Leaves the warp's share of the scores in the 16 rows from `rows` on.
  template <int kStride>
  __device__ __forceinline__ void score(const Halves (&keys)[kKeyGroups],
                                        float (*rows)[kStride]) const {
#pragma unroll
    for (int group = 0; group < kKeyGroups; ++group) {
      float dots[4] = {};
#pragma unroll
      for (int i = 0; i < kLaneColumns / 4; ++i) {
        mma_halves(dots, queries[0].chunks->four(i), queries[1].chunks->four(i),
                   keys[group].four(i));
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float* pair = &rows[8 * half + lane_id() / 4][8 * group + lane_id() % 4 * 2];
        const float factor = queries[half].factor;
        *reinterpret_cast<float2*>(pair) = {dots[2 * half] * factor, dots[2 * half + 1] * factor};
      }
    }
  }

  /// Multiplies each head's sums by its one of the 16 `factors`.
  __device__ __forceinline__ void scale(const float* factors) {
    const Floats<2> mine = {factors[lane_id() / 4], factors[lane_id() / 4 + 8]};
    if (!__all_sync(kFullMask, mine[0] == 1 && mine[1] == 1)) sums = scale_rows(sums, mine);
  }

  /// `values` are the transposed keys.
  template <int kStride>
  __device__ __forceinline__ void add(const Halves (&values)[kKeyGroups], __half (*rows)[kStride]) {
#pragma unroll
    for (int group = 0; group < kKeyGroups; group += 2) {
      const uint4 weights =
          ldmatrix_x4(smem_address(&rows[lane_id() % 16][8 * (group + lane_id() / 16)]));
#pragma unroll
      for (int i = 0; i < kLaneColumns / 2; ++i) {
        mma<__half>(sums.data + 4 * i, weights,
                    {values[group].pairs[i], values[group + 1].pairs[i]});
      }
    }
  }
};

template <class T, int kTiles>
__global__ void __launch_bounds__(kThreads, 3 - kTiles)
    attention_kernel(const __grid_constant__ SpanParams p) {
  constexpr int kHeads = kTiles * kMmaRows;
  extern __shared__ __align__(16) std::byte memory[];
  auto& exchange = *reinterpret_cast<Exchange<kHeads>*>(memory);
  Span span(p, memory + sizeof exchange);
  HeadTile tiles[kTiles];
  const auto for_each_head = [&](auto run) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) run(tiles[i / 2], i % 2, 8 * i + lane_id() / 4);
  };
  uint4 codes[kKeyGroups];
  const auto fetch = [&](int first) {  // Lane 4 g + j has keys g, g + 8 and so on.
#pragma unroll
    for (int i = 0; i < kKeyGroups; ++i) {
      codes[i] = span.fetch(span.entry(first + 8 * i + lane_id() / 4), warp_id());
    }
  };
  pdl_launch_dependents();
  pdl_wait();
  if (blockIdx.x >= p.blocks()) return prefetch_weight(p.ahead, p.blocks());

  span.list_keys();
  fetch(0);
  span.prefetch_from(kTileKeys);
  for_each_head([&](HeadTile& tile, int half, unsigned head) {
    tile.queries[half] = span.fetch_query<T, 1>(head, warp_id()).to_halves();
  });

  const bool has_head = RunningSoftmax::head() < kHeads;
  const auto attend_to_tile = [&](int first, RunningSoftmax& softmax) {
    Halves latents[kKeyGroups];
#pragma unroll
    for (int i = 0; i < kKeyGroups; ++i) latents[i] = Halves::of_codes(codes[i]);
    if (first + kTileKeys < span.keys()) fetch(first + kTileKeys);
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      tiles[i].score(latents, exchange.scores[warp_id()] + i * kMmaRows);
    }
    const unsigned listed = span.listed(first);
    __syncthreads();
    if (has_head) softmax.add(exchange, listed);
#pragma unroll
    for (Halves& group : latents) {
#pragma unroll
      for (std::uint32_t& pair : group.pairs) pair = movmatrix_trans(pair);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      tiles[i].scale(exchange.factors + i * kMmaRows);
      tiles[i].add(latents, exchange.weights + i * kMmaRows);
    }
  };

#pragma unroll 1
  for (int part = 0; part < span.parts(); ++part) {
    RunningSoftmax softmax;
#pragma unroll
    for (HeadTile& tile : tiles) tile.sums = {};
#pragma unroll 1
    for (int first = span.begin(part); first < span.end(part); first += kTileKeys) {
      attend_to_tile(first, softmax);
    }

    const PartTotal total = softmax.total();
    __syncthreads();
    if (has_head && threadIdx.x % 8 == 0) {
      exchange.factors[softmax.head()] = span.finish(part, softmax.head(), total, true);
    }
    __syncthreads();
    for_each_head([&](const HeadTile& tile, int half, unsigned head) {
      span.store<T>(part, head, warp_id(), tile.sums, half, exchange.factors[head]);
    });
  }
}

template <int kTiles>
void launch_tiles(const AttentionParams& p, const Queue& queue) {
  const auto params = SpanParams::of(p, kTiles * kMmaRows, (3 - kTiles) * queue.sm_count());
  const std::size_t shared_bytes = sizeof(Exchange<kTiles * kMmaRows>) + params.list_bytes();
  with_half_dtype(p.q.first.dtype, [&]<class T> {
    launch(attention_kernel<T, kTiles>,
           {with_prefetch_ctas(params.blocks(), p.ahead, queue), kThreads, shared_bytes}, queue,
           params);
  });
}

}  // namespace

void sparse_attention_mma(const AttentionParams& p, const Queue& queue) {
  // Blocks of 32 heads read and widen each code half as often, but there are half as many.
  const std::int64_t narrow_parts = p.tokens.count * ceil_div(p.heads, kMmaRows) * p.split.parts;
  const bool wide = p.heads > kMmaRows && narrow_parts > 2 * queue.sm_count();
  (wide ? launch_tiles<2> : launch_tiles<1>)(p, queue);
}

}  // namespace spotweld::dsa
