// latent_write on the GPU. Everything is FP32 until the conversion to codes:
//
//   rstd  = rsqrt(mean(x^2) + eps)
//   codes = e4m3(((x * rstd) * weight) / scale)
//
// One warp handles a token (see warp_per_token.cuh), so the kernel needs no shared memory and no
// barrier. A decode step is bound by latency, so the warp issues all its loads together, including
// that of the slot, and pays for one round trip to memory. The first chunk (1 KB of input) stays in
// registers. The rest of a wider latent is read a second time to be encoded.
#include "gpu/rows/prefetch.cuh"
#include "kv_cache/fetched_index.cuh"
#include "kv_cache/latent_params.hpp"
#include "kv_cache/warp_per_token.cuh"
#include "quant/cuda/codes.cuh"

namespace spotweld::dsa {
namespace {

using namespace gpu;

struct KernelParams {
  LatentWriteParams write;
  /// The weight or, if there is none, any readable row of the same width. The kernel always loads
  /// it, because a branch around the loads would delay them.
  Row weight_or_dummy;
  PrefetchPlan prefetch;
};

/// Encodes one token's values into its cache entry. All lanes of the warp must make each call.
template <class T, template <class> class Where>
class EntryWriter {
 public:
  using Fragment = RowFragment<T, kFragmentPacks, Where>;

  __device__ __forceinline__ EntryWriter(const PagedCache& cache, std::int64_t slot, float scale)
      : cache_(cache), entry_(cache.entry<kIsVectorized<T, Where>>(slot)), scale_(scale) {}

  __device__ __forceinline__ void put_latent(const Fragment& fragment,
                                             const typename Fragment::Values& y) const {
    const auto scaled = cache_.layout == EntryLayout::kTiled ? apply_tile_scales(fragment, y)
                                                             : apply_cache_scale(y);
    fragment.for_each(scaled, [&](const Where<T>& where, const Values<T>& values) {
      const auto codes = PackCodes<T>::encode(values, encode_e4m3_pair);
      if (where.inside) PackCodes<T>::store(entry_.bytes, where, codes);
    });
  }

  /// Writes the lane's two RoPE values. Absent ones come as zeros, and are not scaled.
  __device__ __forceinline__ void put_rope(Floats<2> pair, bool present) const {
    const int first = 2 * threadIdx.x;
    if (cache_.layout == EntryLayout::kTiled) {
      // Convert both at once. After a scalar conversion, ptxas 13.0 miscompiles the extraction of a
      // byte as the truncation of a float.
      entry_.put(entry_.rope_offset(first), Pack<__nv_bfloat16>::narrow({pair[0], pair[1]}).bits.x);
    } else if (cache_.layout == EntryLayout::kWithRope) {
      if (present) pair = apply_cache_scale(pair);
      const std::uint16_t codes = encode_e4m3_pair(pair[0], pair[1]);
      entry_.put(entry_.width + first, codes);
    }
  }

 private:
  static constexpr int kTileLanes = kTileWidth / kPackSize<T>;

  template <int N>
  __device__ __forceinline__ Floats<N> apply_cache_scale(const Floats<N>& y) const {
    if (cache_.device_scale) return divide(y, cache_.divisor(scale_), false);
    return y * y.all(cache_.inverse_scale);
  }

  /// Computes and stores each tile's scale, and returns the scaled values. The scales are powers of
  /// two, so multiplying by the reciprocal is exact.
  __device__ __forceinline__ auto apply_tile_scales(const Fragment& fragment,
                                                    const typename Fragment::Values& y) const {
    const auto tile_amax = Floats<kFragmentPacks>::from([&](int pack) {
      float amax = 0;
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) amax = fmaxf(amax, fabsf(y[pack * kPackSize<T> + i]));
      return lane_max(amax, kTileLanes);
    });
    return fragment.join([&](const Where<T>& where) {
      const auto [scale, inverse] = TileScale::of(tile_amax[where.index]);
      if (where.inside && threadIdx.x % kTileLanes == 0) {
        entry_.put(entry_.scale_offset(where.column), bits_of(scale));
      }
      return y.template part<kPackSize<T>>(where.index) * Values<T>::all(inverse);
    });
  }

  const PagedCache& cache_;
  Entry<kIsVectorized<T, Where>> entry_;
  float scale_;
};

/// The usual calls have one chunk, a weight in the input's dtype and no scale on the device. They
/// have instantiations without the run-time branches, which cost a tenth of the time for a few
/// tokens.
enum class FastPath : std::uint8_t {
  kNone,
  kPlain,  ///< kPlain entries, for a model with no RoPE.
  kTiled,  ///< kTiled entries, with contiguous RoPE values.
};

template <class T>
FastPath fast_path_of(const LatentWriteParams& p) {
  if (p.grid.width != kChunkWidth<T> || !p.weight || p.weight.dtype != kDTypeOf<T> ||
      p.cache.device_scale != nullptr) {
    return FastPath::kNone;
  }
  if (p.cache.layout == EntryLayout::kPlain) return FastPath::kPlain;
  const bool tiled = p.cache.layout == EntryLayout::kTiled && p.rope && p.rope.first.step == 1;
  return tiled ? FastPath::kTiled : FastPath::kNone;
}

/// Restates what fast_path_of() found as constants, so that the compiler folds the branches.
template <class T, FastPath kFastPath>
__device__ __forceinline__ KernelParams with_fast_path_constants(KernelParams params) {
  LatentWriteParams& p = params.write;
  p.grid.width = kChunkWidth<T>;
  params.weight_or_dummy = p.weight = assume_present(assume_dtype<T>(p.weight));
  if constexpr (kFastPath == FastPath::kPlain) {
    p.rope = {};
    p.cache.layout = EntryLayout::kPlain;
  } else {
    p.rope.first.present = true;
    p.rope.first.step = 1;
    p.cache.layout = EntryLayout::kTiled;
    p.cache.width = kChunkWidth<T>;
  }
  p.cache.device_scale = nullptr;
  return params;
}

/// Reports slots that are past the end of the cache. Extra warps after the last token's run this,
/// with one lane for each token. Checking in the token's own warp, or inlining this function, would
/// slow a small batch by 2%.
template <bool kVectorized, class Int>
__device__ __noinline__ void report_bad_slots(const LatentWriteParams& p) {
  const auto tokens = static_cast<Int>(p.grid.rows);
  const Int token = (team_row<Int>() - tokens) * kWarpSize + threadIdx.x;
  if (token >= tokens) return;
  const Row slot = p.slots[locate_token<kVectorized>(p.grid, token)];
  pdl_wait();
  p.faults.report(Fault::of_index(Fault::kSlot, slot.index_at(0), p.cache.slots));
}

template <class T, template <class> class Where>
constexpr int kMinCtasPerSm = kIsVectorized<T, Where> ? 4 : 3;

template <class T, template <class> class Where, FastPath kFastPath = FastPath::kNone>
__global__ void __launch_bounds__(kMaxCtaThreads, kMinCtasPerSm<T, Where>)
    latent_write_kernel(const __grid_constant__ KernelParams params) {
  using Fragment = RowFragment<T, kFragmentPacks, Where>;
  using Int = typename Fragment::Int;
  const auto& [p, weight_or_dummy, prefetch] =
      kFastPath != FastPath::kNone ? with_fast_path_constants<T, kFastPath>(params) : params;
  pdl_launch_dependents();
  const auto token = team_row<Int>();
  if (token >= static_cast<Int>(p.grid.rows)) {
    return report_bad_slots<kIsVectorized<T, Where>, Int>(params.write);
  }
  const auto index = locate_token<kIsVectorized<T, Where>>(p.grid, token);
  const Row kv = assume_present(assume_dtype<T>(p.kv[index]));
  const Row slot_row = p.slots[index];
  const Row rope = p.rope[index];
  const T* lane_rope = rope.as<T>() + 2 * threadIdx.x * rope.step;
  const Fragment first_chunk(0, p.grid.width);
  // Under PDL the first wave can warm L2 before its predecessor ends. Only one token requests a
  // cache line that several share.
  if (prefetch.in_first_wave()) {
    prefetch_l2(kv, first_chunk);
    if (rope) prefetch_l2(lane_rope);
    if (token == 0) prefetch_l2(p.weight, first_chunk);
    if (token % 4 == 0 && threadIdx.x == 0) prefetch_l2(slot_row.data);
  }
  if (prefetch.looks_ahead()) {
    prefetch.request_ahead(kv, p.kv, first_chunk);
    if (rope) {
      const Row later = prefetch.template row_ahead<Int>(rope, p.rope);
      prefetch_l2(later.as<T>() + 2 * threadIdx.x * rope.step);
    }
  }
  pdl_wait();

  const FetchedIndex fetched_slot(slot_row);
  const float scale = p.cache.load_scale();
  T pair[2] = {};
  if (rope) pair[0] = lane_rope[0], pair[1] = lane_rope[rope.step];
  FetchedPacks<T, kFragmentPacks> fetched;
  fetch(fetched, kv, first_chunk);
  std::conditional_t<kIsVectorized<T, Where>, FetchedWeights<T, kFragmentPacks>, Row> weight;
  if constexpr (kIsVectorized<T, Where>) {
    fetch(weight, assume_present(weight_or_dummy), first_chunk);
  } else {
    weight = p.weight;
  }
  // This barrier keeps ptxas from sinking any of the loads above to after the sum of squares.
  __syncwarp();
  const auto x = load<T>(fetched, first_chunk);
  const std::int64_t slot = fetched_slot.value();
  const Int chunks =
      p.cache.contains(slot) ? ceil_div(static_cast<Int>(p.grid.width), kChunkWidth<T>) : 0;

  float squares = 0;
  const auto add_squares = [&](const Where<T>& where, const Values<T>& values) {
    const float sum = values.sum_of_squares();
    squares += where.inside ? sum : 0;
  };
  first_chunk.for_each(x, add_squares);
#pragma unroll 1
  for (Int chunk = 1; chunk < chunks; ++chunk) {
    const Fragment fragment(chunk, p.grid.width);
    fragment.for_each(load_as<T>(kv, fragment), add_squares);
  }
  const EntryWriter<T, Where> entry(p.cache, slot, scale);
  squares = lane_sum(squares, kWarpSize);
  const auto rstd = x.all(p.inverse_rms(squares));

  if (chunks == 0) return;
  entry.put_latent(first_chunk, p.weight ? x * rstd * load<T>(weight, first_chunk) : x);
  entry.put_rope({pair[0], pair[1]}, rope.present);
#pragma unroll 1
  for (Int chunk = 1; chunk < chunks; ++chunk) {
    const Fragment fragment(chunk, p.grid.width);
    const auto later = load_as<T>(kv, fragment);
    entry.put_latent(fragment, p.weight ? later * rstd * load<T>(p.weight, fragment) : later);
  }
}

template <class T>
auto vectorized_kernel(const LatentWriteParams& p) {
  switch (fast_path_of<T>(p)) {
    case FastPath::kPlain: return latent_write_kernel<T, AlignedPackCoord, FastPath::kPlain>;
    case FastPath::kTiled: return latent_write_kernel<T, AlignedPackCoord, FastPath::kTiled>;
    default: return latent_write_kernel<T, AlignedPackCoord>;
  }
}

}  // namespace

void latent_write_cuda(const LatentWriteParams& p, const Queue& queue) {
  const bool vectorized = vectorizable(p.grid, p.kv, p.slots, p.cache) && p.rope.compact() &&
                          p.weight.aligned_to(kPackBytes);
  LaunchShape shape = one_warp_per_token(p.grid.rows, queue);
  PrefetchPlan prefetch(shape, queue);
  prefetch.set_distance_bytes(PrefetchPlan::kDistanceBytes, {&p.kv, &p.rope}, p.grid, shape);
  const std::int64_t reporting_warps = ceil_div(p.grid.rows, kWarpSize);
  shape.grid.x = ceil_div(p.grid.rows + reporting_warps, shape.block.y);
  with_dtype(p.kv.first.dtype, [&]<class T> {
    const auto kernel = vectorized ? vectorized_kernel<T>(p) : latent_write_kernel<T, AnyPackCoord>;
    launch(kernel, shape, queue, {p, p.weight ? p.weight : p.kv.first, prefetch});
  });
}

}  // namespace spotweld::dsa
