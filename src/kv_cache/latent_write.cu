// latent_write on the GPU: codes = e4m3(((x * r) * w) / scale), with r = rsqrt(mean(x^2) + eps).
//
// A warp takes a token (warp_per_token.cuh). It issues every load at once, the slot's too, so one
// trip to memory serves them all, and it needs no shared memory or barrier. The first run stays in
// registers, and any others are read twice. All is FP32 until the conversion to codes.
#include "gpu/rows/prefetch.cuh"
#include "kv_cache/latent_params.hpp"
#include "kv_cache/warp_per_token.cuh"
#include "quant/cuda/codes.cuh"

namespace spotweld::dsa {
namespace {

using namespace gpu;

struct KernelParams {
  WriteParams write;
  /// Any row of the same width, if there is no weight. A branch around its loads would delay them.
  Row weight_or_filler;
  PrefetchPlan prefetch;
};

/// An int32 or int64 on its way from memory. Widening it at once would hold up the loads after it.
class FetchedIndex {
 public:
  __device__ explicit FetchedIndex(const Row& row)
      : wide_(row.dtype == DType::kInt64),
        low_(row.as<std::int32_t>()[0]),
        high_(row.as<std::int32_t>()[wide_]) {}

  __device__ std::int64_t value() const {
    return wide_ ? std::int64_t{high_} << 32 | static_cast<std::uint32_t>(low_) : low_;
  }

 private:
  bool wide_;
  std::int32_t low_, high_;
};

/// Encodes one token's values into its entry. The whole warp makes each call.
template <class T, template <class> class Where>
class EntryWriter {
 public:
  using Run = RowFragment<T, kRunPacks, Where>;

  __device__ __forceinline__ EntryWriter(const PagedCache& cache, std::int64_t slot, float scale)
      : cache_(cache), entry_(cache.entry<kIsRegular<T, Where>>(slot)), scale_(scale) {}

  __device__ __forceinline__ void put_latent(const Run& run, const typename Run::Values& y) const {
    const auto scaled = cache_.layout == EntryLayout::kTiled ? by_tiles(run, y) : by_one_scale(y);
    run.for_each(scaled, [&](const Where<T>& where, const Values<T>& values) {
      const auto codes = PackCodes<T>::encode(values, encode_e4m3_pair);
      if (where.inside) PackCodes<T>::store(entry_.bytes, where, codes);
    });
  }

  /// An absent pair is zeros, and stays so under any scale.
  __device__ __forceinline__ void put_rope(Floats<2> pair, bool present) const {
    const int first = 2 * threadIdx.x;
    if (cache_.layout == EntryLayout::kTiled) {
      // As a pair: ptxas 13.0 takes a byte of a lone conversion's result for a float to truncate.
      entry_.put(entry_.rope_at(first), Pack<__nv_bfloat16>::narrow({pair[0], pair[1]}).bits.x);
    } else if (cache_.layout == EntryLayout::kWithRope) {
      if (present) pair = by_one_scale(pair);
      const std::uint16_t codes = encode_e4m3_pair(pair[0], pair[1]);
      entry_.put(entry_.width + first, codes);
    }
  }

 private:
  static constexpr int kTileLanes = kTileWidth / kPackSize<T>;

  template <int N>
  __device__ __forceinline__ Floats<N> by_one_scale(const Floats<N>& y) const {
    if (cache_.device_scale) return divide(y, cache_.divisor(scale_), false);
    return y * y.all(cache_.inverse_scale);
  }

  /// Also stores the scales. They are powers of two, so a product does for the quotient.
  __device__ __forceinline__ auto by_tiles(const Run& run, const typename Run::Values& y) const {
    const auto maxima = Floats<kRunPacks>::from([&](int turn) {
      float amax = 0;
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) amax = fmaxf(amax, fabsf(y[turn * kPackSize<T> + i]));
      return lane_reduce(amax, kTileLanes, [](float a, float b) { return fmaxf(a, b); });
    });
    return run.join([&](const Where<T>& where) {
      const auto [scale, inverse] = TileScale::of(maxima[where.turn]);
      if (where.inside && threadIdx.x % kTileLanes == 0) {
        entry_.put(entry_.scale_at(where.column), bits_of(scale));
      }
      return y.template part<kPackSize<T>>(where.turn) * Values<T>::all(inverse);
    });
  }

  const PagedCache& cache_;
  Entry<kIsRegular<T, Where>> entry_;
  float scale_;
};

/// The call of a model with no RoPE: one run, with a weight like it, into entries of codes alone.
/// Its kernel has no branches to take, which at a few tokens are a tenth of the time.
template <class T>
bool is_plain(const WriteParams& p) {
  return p.grid.width == kRunWidth<T> && p.weight && p.weight.dtype == kDTypeOf<T> &&
         p.cache.layout == EntryLayout::kPlain && p.cache.device_scale == nullptr;
}

/// Tells the compiler what is_plain() found.
template <class T>
__device__ __forceinline__ KernelParams as_plain(KernelParams params) {
  WriteParams& p = params.write;
  p.grid.width = kRunWidth<T>;
  params.weight_or_filler = p.weight = required(holding<T>(p.weight));
  p.rope = {};
  p.cache.layout = EntryLayout::kPlain;
  p.cache.device_scale = nullptr;
  return params;
}

/// For the warps after the last token's, with a lane to a token. In a token's own warp, or inlined,
/// this would cost a small batch 2%.
template <bool kRegular, class Int>
__device__ __noinline__ void report_bad_slots(const WriteParams& p) {
  const auto tokens = static_cast<Int>(p.grid.rows);
  const Int token = (team_row<Int>() - tokens) * kWarpSize + threadIdx.x;
  if (token >= tokens) return;
  const Row slot = p.slots[locate_token<kRegular>(p.grid, token)];
  pdl_wait();
  p.faults.report(Fault::of_index(Fault::kSlot, slot.index_at(0), p.cache.slots));
}

template <class T, template <class> class Where, bool kPlain = false>
__global__ __launch_bounds__(
    kMaxBlockThreads,
    kIsRegular<T, Where>
        ? 4
        : 3) void latent_write_kernel(const __grid_constant__ KernelParams params) {
  using Run = RowFragment<T, kRunPacks, Where>;
  using Int = typename Run::Int;
  const auto& [p, weight_or_filler, prefetch] = kPlain ? as_plain<T>(params) : params;
  pdl_launch_dependents();
  const auto token = team_row<Int>();
  if (token >= static_cast<Int>(p.grid.rows))
    return report_bad_slots<kIsRegular<T, Where>, Int>(params.write);
  const auto index = locate_token<kIsRegular<T, Where>>(p.grid, token);
  const Row kv = required(holding<T>(p.kv[index]));
  const Row slot_row = p.slots[index];
  const Row rope = p.rope[index];
  const T* my_rope = rope.as<T>() + 2 * threadIdx.x * rope.step;
  const Run first(0, p.grid.width);
  if (prefetch.in_first_wave()) {  // What tokens share a line of is left to one of them.
    prefetch_l2(kv, first);
    if (rope) prefetch_l2(my_rope);
    if (token == 0) prefetch_l2(p.weight, first);
    if (token % 4 == 0 && threadIdx.x == 0) prefetch_l2(slot_row.data);
  }
  if (prefetch.leads()) prefetch.request_ahead(kv, p.kv, first);
  pdl_wait();

  const FetchedIndex fetched_slot(slot_row);
  const float scale = p.cache.load_scale();
  T pair[2] = {};
  if (rope) pair[0] = my_rope[0], pair[1] = my_rope[rope.step];
  Fetched<T, kRunPacks> fetched;
  fetch(fetched, kv, first);
  std::conditional_t<kIsRegular<T, Where>, FetchedWeights<T, kRunPacks>, Row> weight;
  if constexpr (kIsRegular<T, Where>) {
    fetch(weight, required(weight_or_filler), first);
  } else {
    weight = p.weight;
  }
  __syncwarp();  // Keeps the assembler from putting any of those loads off until after the sum.
  const auto x = load<T>(fetched, first);
  const std::int64_t slot = fetched_slot.value();
  const Int runs = p.cache.holds(slot) ? ceil_div(static_cast<Int>(p.grid.width), kRunWidth<T>) : 0;

  float squares = 0;
  const auto add_squares = [&](const Where<T>& where, const Values<T>& values) {
    const float sum = values.sum_of_squares();
    squares += where.inside ? sum : 0;
  };
  first.for_each(x, add_squares);
#pragma unroll 1
  for (Int number = 1; number < runs; ++number) {
    const Run run(number, p.grid.width);
    run.for_each(load_as<T>(kv, run), add_squares);
  }
  const EntryWriter<T, Where> entry(p.cache, slot, scale);
  squares = lane_reduce(squares, kWarpSize, [](float a, float b) { return a + b; });
  const auto r = x.all(p.inverse_rms(squares));

  if (runs == 0) return;
  entry.put_latent(first, p.weight ? x * r * load<T>(weight, first) : x);
  entry.put_rope({pair[0], pair[1]}, rope.present);
#pragma unroll 1
  for (Int number = 1; number < runs; ++number) {
    const Run run(number, p.grid.width);
    const auto later = load_as<T>(kv, run);
    entry.put_latent(run, p.weight ? later * r * load<T>(p.weight, run) : later);
  }
}

}  // namespace

void latent_write_cuda(const WriteParams& p, const Queue& queue) {
  const bool whole = regular(p.grid, p.kv, p.slots, p.cache) && p.rope.compact() &&
                     p.weight.aligned_to(kPackBytes);
  LaunchShape shape = one_warp_per_token(p.grid.rows, queue);
  PrefetchPlan prefetch(shape, queue);
  prefetch.lead_by_bytes(PrefetchPlan::kLeadBytes, {&p.kv}, p.grid, shape);
  const std::int64_t reporting_warps = ceil_div(p.grid.rows, kWarpSize);
  shape.grid.x = ceil_div(p.grid.rows + reporting_warps, shape.block.y);
  with_dtype(p.kv.first.dtype, [&]<class T> {
    const auto kernel = !whole           ? latent_write_kernel<T, AnyPack>
                        : is_plain<T>(p) ? latent_write_kernel<T, WholePack, true>
                                         : latent_write_kernel<T, WholePack>;
    launch(kernel, shape, queue, {p, p.weight ? p.weight : p.kv.first, prefetch});
  });
}

}  // namespace spotweld::dsa
