// sparse_attention on the tensor cores that every GPU has, in float16, which holds each code
// exactly.
//
// A block has 16 or 32 heads of a token, and one or more parts of its keys, 32 at a time. Each of
// its eight warps owns 64 columns of the latent: of the queries, of the keys and of the sums. So a
// code goes from memory to one lane's registers, is widened once, and serves as key and,
// transposed, as value. Only the warps' shares of the scores, and the weights made of them, pass
// through shared memory.
//
// A head's arithmetic depends on nothing but how its keys are split. Several parts leave their
// results in float16, and a second kernel merges those in order.
#include <algorithm>

#include "dsa/attention_parts.cuh"
#include "gpu/launch.cuh"

namespace spotweld::dsa {
namespace {

using namespace gpu;

constexpr int kThreads = kWarps * kWarpSize;
constexpr int kKeyGroups = kTileKeys / kMmaColumns;

struct Params : AttentionParams {
  /// So many blocks share a token's parts. The last takes any odd ones, which end with the tail.
  unsigned spans;
  int block_keys;  ///< The most that one has.
};

/// A warp's columns of 16 heads. Lane 4 g + j has heads g and g + 8.
struct HeadTile {
  Query queries[2];
  float sums[kLaneColumns / 2][4];  ///< By pair of columns, as accumulators.

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (auto& four : sums) four[0] = four[1] = four[2] = four[3] = 0;
  }

  /// Leaves the warp's share of the scores in the 16 rows from `rows` on.
  template <int kStride>
  __device__ __forceinline__ void score(const Halves (&keys)[kKeyGroups],
                                        float (*rows)[kStride]) const {
#pragma unroll
    for (int group = 0; group < kKeyGroups; ++group) {
      float dots[4] = {};
#pragma unroll
      for (int i = 0; i < kLaneColumns / 4; ++i) {
        gemm::mma_halves(dots, queries[0].halves.four(i), queries[1].halves.four(i),
                         keys[group].four(i));
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float* pair = &rows[8 * half + this_lane() / 4][8 * group + this_lane() % 4 * 2];
        const float factor = queries[half].factor;
        *reinterpret_cast<float2*>(pair) = {dots[2 * half] * factor, dots[2 * half + 1] * factor};
      }
    }
  }

  /// Multiplies each head's sums by its one of the 16 `factors`.
  __device__ __forceinline__ void scale(const float* factors) {
    const float upper = factors[this_lane() / 4], lower = factors[this_lane() / 4 + 8];
    if (__all_sync(kWholeWarp, upper == 1 && lower == 1)) return;
#pragma unroll
    for (auto& four : sums) four[0] *= upper, four[1] *= upper, four[2] *= lower, four[3] *= lower;
  }

  /// `values` are the transposed keys.
  template <int kStride>
  __device__ __forceinline__ void add(const Halves (&values)[kKeyGroups], __half (*rows)[kStride]) {
#pragma unroll
    for (int group = 0; group < kKeyGroups; group += 2) {
      const uint4 weights =
          load_matrices(shared_address(&rows[this_lane() % 16][8 * (group + this_lane() / 16)]));
#pragma unroll
      for (int i = 0; i < kLaneColumns / 2; ++i) {
        mma<__half>(sums[i], weights, {values[group].pairs[i], values[group + 1].pairs[i]});
      }
    }
  }

  template <class T>
  __device__ __forceinline__ void store(int half, std::byte* row) const {
#pragma unroll
    for (int pack = 0; pack < 2; ++pack) {
      const auto values =
          Floats<8>::from([&](int i) { return sums[4 * pack + i / 2][2 * half + i % 2]; });
      reinterpret_cast<uint4*>(row)[first_column() / 8 + pack] = Pack<T>::narrow(values).bits;
    }
  }
};

/// The whole block lists its keys. Returns how many there are, less any skipped at the end.
__device__ __forceinline__ int list_keys(const Params& p, std::int64_t t, const Token& token,
                                         std::int64_t first, int count, const KeyList& list) {
  __shared__ int ends[kWarps];
  int end = 0;
#pragma unroll 3
  for (int i = threadIdx.x; i < count; i += kThreads) {
    Key key = first + i < p.keys ? p.key(t, token, first + i) : Key{{}, -kInfinity};
    // Each tile's loads are only one tile ahead, which does not cover a trip to memory.
    if (key.entry && p.tokens.count <= kMaxSkinnyRows) prefetch_l2(key.entry.data, p.cache.width);
    if (key.bias != -kInfinity) end = i + 1;
    list.set(i, key);
  }
  end = __reduce_max_sync(kWholeWarp, end);
  if (this_lane() == 0) ends[this_warp()] = end;
  __syncthreads();
  return __reduce_max_sync(kWholeWarp, ends[this_lane() % kWarps]);
}

template <class T, int kTiles>
__global__ void __launch_bounds__(kThreads, 3 - kTiles)
    attention_kernel(const __grid_constant__ Params p) {
  constexpr int kHeads = kTiles * kMmaRows;
  extern __shared__ __align__(16) std::byte memory[];
  auto& exchange = *reinterpret_cast<Exchange<kHeads>*>(memory);
  const KeyList list(memory + sizeof exchange, p.block_keys);
  const unsigned groups = ceil_div(p.heads, kHeads), parts = p.split.parts;
  const unsigned first_head = blockIdx.x % groups * kHeads;
  const std::uint64_t span = blockIdx.x / groups % p.spans;
  const unsigned first_part = span * parts / p.spans;
  const int own_parts = (span + 1) * parts / p.spans - first_part;
  const std::int64_t t = blockIdx.x / groups / p.spans;
  const int width = p.cache.width;
  const auto for_each_head = [&](auto run) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const std::int64_t head = first_head + 8 * i + this_lane() / 4;
      run(i / 2, i % 2, head, head < p.heads && first_column() < width);
    }
  };
  release_successor();
  wait_for_predecessor();

  const Token token = p.tokens[t];
  const float cache_scale = p.cache.load_scale();
  const bool is_lost = p.is_lost(token);
  const int keys = list_keys(p, t, token, std::int64_t{first_part} * p.split.keys,
                             own_parts * p.split.keys, list);
  uint4 codes[kKeyGroups];
  list.fetch(codes, 0, width);
  HeadTile tiles[kTiles];
  for_each_head([&](int tile, int half, std::int64_t head, bool exists) {
    Query& query = tiles[tile].queries[half];
    query = Query::load<T>(exists ? p.q[RowIndex{head, t, 0}].data : nullptr);
    query.factor *= p.scale * cache_scale * kLog2E;
  });

  const bool has_head = RunningSoftmax::head() < kHeads;
  const auto attend_to_tile = [&](int first, RunningSoftmax& softmax) {
    Halves latents[kKeyGroups];
#pragma unroll
    for (int i = 0; i < kKeyGroups; ++i) latents[i] = Halves::of_codes(codes[i]);
    if (first + kTileKeys < keys) list.fetch(codes, first + kTileKeys, width);
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      tiles[i].score(latents, exchange.scores[this_warp()] + i * kMmaRows);
    }
    __syncthreads();
    if (has_head) softmax.add(exchange, list, first);
#pragma unroll
    for (Halves& group : latents) {
#pragma unroll
      for (std::uint32_t& pair : group.pairs) pair = transposed(pair);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      tiles[i].scale(exchange.factors + i * kMmaRows);
      tiles[i].add(latents, exchange.weights + i * kMmaRows);
    }
  };

  const auto finish_part = [&](unsigned part, float2 total) {
    const auto partial = [&](std::int64_t head) { return (t * p.heads + head) * parts + part; };
    __syncthreads();
    if (has_head && threadIdx.x % 8 == 0) {
      const std::int64_t head = first_head + RunningSoftmax::head();
      exchange.factors[RunningSoftmax::head()] =
          total.y == 0 ? 0 : (parts > 1 ? 1 : cache_scale) / total.y;
      if (parts > 1 && head < p.heads)
        static_cast<float2*>(p.partial_masses)[partial(head)] = total;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kTiles; ++i) tiles[i].scale(exchange.factors + i * kMmaRows);
    for_each_head([&](int tile, int half, std::int64_t head, bool exists) {
      if (!exists) return;
      if (parts == 1) return tiles[tile].template store<T>(half, p.out[RowIndex{head, t, 0}].data);
      auto* outputs = static_cast<std::byte*>(p.partial_outputs);
      tiles[tile].template store<__half>(half, outputs + partial(head) * width * sizeof(__half));
    });
  };

#pragma unroll 1
  for (int part = 0; part < own_parts; ++part) {
    RunningSoftmax softmax(is_lost);
#pragma unroll
    for (HeadTile& tile : tiles) tile.clear();
    const int end = min((part + 1) * p.split.keys, keys);
#pragma unroll 1
    for (int first = part * p.split.keys; first < end; first += kTileKeys)
      attend_to_tile(first, softmax);
    finish_part(first_part + part, softmax.finish());
  }
}

/// A block has one head of a token, and a thread 8 of its columns.
template <class T>
__global__ void merge_kernel(const __grid_constant__ AttentionParams p) {
  constexpr int kInFlight = 18;
  const int packs = p.cache.width / 8, parts = p.split.parts;
  const std::int64_t first = std::int64_t{blockIdx.x} * parts;
  const auto* masses = static_cast<const float2*>(p.partial_masses) + first;
  const auto* outputs = static_cast<const uint4*>(p.partial_outputs) + first * packs + threadIdx.x;
  const Row out = p.out[RowIndex{blockIdx.x % p.heads, blockIdx.x / p.heads, 0}];
  release_successor();
  wait_for_predecessor();

  Floats<8> sum = {};
  float peak = -0x1p126F, mass = 0;
#pragma unroll 1
  for (int part = 0; part < parts; part += kInFlight) {
    float2 totals[kInFlight];
    uint4 results[kInFlight];
    float raised = peak;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      totals[i] = part + i < parts ? masses[part + i] : float2{peak, 0};
      results[i] = part + i < parts ? outputs[(part + i) * packs] : uint4{};
    }
#pragma unroll
    for (const float2& total : totals) raised = fmaxf(raised, total.x);
    const float kept = exp2_approx(peak - raised);
    peak = raised, mass *= kept, sum = sum * sum.all(kept);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float weight = totals[i].y * exp2_approx(totals[i].x - peak);
      mass += weight;
      sum = fma(Pack<__half>{results[i]}.widen(), sum.all(weight), sum);
    }
  }
  const float factor = mass == 0 ? 0 : p.cache.load_scale() / mass;
  out.as<uint4>()[threadIdx.x] = Pack<T>::narrow(sum * sum.all(factor)).bits;
}

}  // namespace

void sparse_attention_mma(const AttentionParams& p, const Queue& queue) {
  // Blocks of 32 heads read and widen each code half as often, but there are half as many.
  const std::int64_t narrow_lists = p.tokens.count * ceil_div(p.heads, kMmaRows);
  const bool wide =
      p.heads > kMmaRows && narrow_lists * p.split.parts > 2 * queue.multiprocessors();
  const std::int64_t lists = p.tokens.count * ceil_div(p.heads, (1 + wide) * kMmaRows);
  // Starting a block costs as much as three tiles, so they take enough parts to make one wave.
  const std::int64_t room = std::max<std::int64_t>((2 - wide) * queue.multiprocessors() / lists, 1);
  const std::int64_t spans =
      std::clamp(room, ceil_div(p.split.parts, KeySplit::kMaxKeys / p.split.keys), p.split.parts);
  const Params params{p, static_cast<unsigned>(spans),
                      static_cast<int>(ceil_div(p.split.parts, spans) * p.split.keys)};
  const std::size_t exchange_bytes =
      wide ? sizeof(Exchange<2 * kMmaRows>) : sizeof(Exchange<kMmaRows>);
  const LaunchShape shape{dim3(lists * spans), kThreads,
                          exchange_bytes + KeyList::kBytesEach * params.block_keys};
  with_half_dtype(p.q.first.dtype, [&]<class T> {
    launch(wide ? attention_kernel<T, 2> : attention_kernel<T, 1>, shape, queue, params);
    if (p.split.parts == 1) return;
    launch(merge_kernel<T>, {dim3(p.tokens.count * p.heads), dim3(p.cache.width / 8)}, queue, p);
  });
}

}  // namespace spotweld::dsa
