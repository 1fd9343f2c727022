// Converts the visible keys and values of an E4M3 cache to 16-bit tiles, for Hopper's prefill
// kernel. That kernel reads a tile once for every 128 rows, and would run at half its speed if it
// converted the tile each time. The conversion is exact, so results are the same either way.
//
// A CTA converts tiles of one KV head, in ascending order. Every warp finds their sequences by
// itself. Absent keys and the columns past a narrow head become zeros.
#include "attention/sm90/widen_cache.cuh"

#include <algorithm>

#include "gpu/runtime/launch.cuh"

namespace spotweld::fmha {
namespace {

using namespace gpu;

constexpr int kWidenThreads = 512, kWidenCtasPerSm = 2;

struct WidenParams : Params {
  WidenedCache widened;
};

/// Converts the keys from `first_key` on, and their values. A thread takes every 512th pack.
template <class T, class Pair>
__device__ __forceinline__ void widen_pair(const Params& p, const Sequence& sequence, int kv_head,
                                           int first_key, std::byte* pair) {
  using KTile = typename Pair::KTile;
  using VTile = typename Pair::VTile;
  constexpr int kSteps = ceil_div(Pair::kKeys * KTile::kPacks, kWidenThreads);
  const auto row = [](int step) { return (step * kWidenThreads + threadIdx.x) / KTile::kPacks; };
  const auto pack = [](int step) { return (step * kWidenThreads + threadIdx.x) % KTile::kPacks; };

  KeyLocation locations[kSteps];
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
    if (row(i) < Pair::kKeys)
      locations[i] = {p, sequence, p.visible(sequence), first_key + static_cast<int>(row(i))};
  }
  uint2 keys[kSteps], values[kSteps];
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
    const auto load = [&](const Rows& rows, int width) {
      const auto* codes = reinterpret_cast<const uint2*>(locations[i].address(p, rows, kv_head));
      return codes != nullptr && pack(i) * sizeof(uint2) < width ? codes[pack(i)] : uint2{};
    };
    keys[i] = load(p.kv.k, p.qk_dim), values[i] = load(p.kv.v, p.v_dim);
  }
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
    if (row(i) >= Pair::kKeys) break;
    auto* key = reinterpret_cast<uint4*>(pair + KTile::offset(row(i), pack(i)));
    *key = widen_pack<T>(keys[i]);
    if (pack(i) < VTile::kPacks) key[KTile::kBytes / kPackBytes] = widen_pack<T>(values[i]);
    locations[i].report_bad_page(p);
  }
}

template <class T, class Pair>
__global__ void __launch_bounds__(kWidenThreads, kWidenCtasPerSm)
    widen_cache_kernel(const __grid_constant__ WidenParams p) {
  const int capacity = p.widened.capacity, kv_head = blockIdx.x % p.kv_heads;
  pdl_wait();
  pdl_launch_dependents();
  int tile = blockIdx.x / p.kv_heads, passed = 0;
  // Each lane counts the tiles of one sequence. Counts stop at the capacity, so no sum overflows.
#pragma unroll 1
  for (int first = 0; first < p.num_sequences; first += kWarpSize) {
    const int index = first + lane_id();
    const Sequence sequence = index < p.num_sequences ? p.sequence(index) : Sequence();
    const auto [begin, end] = p.visible(sequence);
    const int skipped = begin / Pair::kKeys, last = max(end - 1, begin) / Pair::kKeys;
    const int count = is_prefill(sequence) ? min(last + 1 - skipped, capacity) : 0;
    const int tiles_end = passed + warp_inclusive_sum(count), origin = tiles_end - count - skipped;
    if (blockIdx.x == 0 && warp_id() == 0 && index < p.num_sequences)
      p.widened.origins[index] = origin;
    passed = min(__shfl_sync(kFullMask, tiles_end, kWarpSize - 1), capacity);
#pragma unroll 1
    for (; tile < passed; tile += gridDim.x / p.kv_heads) {
      const int owner = __ffs(__ballot_sync(kFullMask, tile < tiles_end)) - 1;
      const auto of_owner = [&](int value) { return __shfl_sync(kFullMask, value, owner); };
      const Sequence found{first + owner, 0, of_owner(sequence.queries), 0,
                           of_owner(sequence.keys)};
      widen_pair<T, Pair>(p, found, kv_head, (tile - of_owner(origin)) * Pair::kKeys,
                          Pair::address(p.widened, kv_head, tile));
    }
  }
}

}  // namespace

void widen_cache(const Params& p, const WidenedCache& widened, const Queue& queue) {
  const unsigned ctas =
      std::clamp(kWidenCtasPerSm * queue.sm_count() / p.kv_heads, 1, widened.capacity) * p.kv_heads;
  with_half_dtype(p.q.first.dtype, [&]<class T> {
    with_head_dims(p, [&]<int kQkDim, int kVDim> {
      launch(widen_cache_kernel<T, TilePair<kQkDim, kVDim>>, {ctas, kWidenThreads}, queue,
             WidenParams{p, widened});
    });
  });
}

}  // namespace spotweld::fmha
