// latent_gather on the GPU: out = code * scale, computed in FP32 and rounded once to the output
// dtype.
//
// One warp handles a token (see warp_per_token.cuh). It issues all the loads of a chunk before any
// of its stores, so that their latencies overlap.
#include "kv_cache/latent_params.hpp"
#include "kv_cache/warp_per_token.cuh"
#include "quant/cuda/codes.cuh"

namespace spotweld::dsa {
namespace {

using namespace gpu;

template <class T, template <class> class Where>
__global__ __launch_bounds__(kMaxCtaThreads) void latent_gather_kernel(
    const __grid_constant__ LatentGatherParams p) {
  using Fragment = RowFragment<T, kFragmentPacks, Where>;
  using Int = typename Fragment::Int;
  const PagedCache& cache = p.cache;
  pdl_launch_dependents();
  const auto token = team_row<Int>();
  if (token >= static_cast<Int>(p.grid.rows)) return;
  const auto index = locate_token<kIsVectorized<T, Where>>(p.grid, token);
  const Row out = p.out[index];
  const Row slot_row = p.slots[index];
  pdl_wait();

  const std::int64_t slot = slot_row.index_at(0);
  const float scale = cache.load_scale();
  const bool in_cache = cache.contains(slot);
  const auto entry = cache.entry<kIsVectorized<T, Where>>(slot);

  const auto decode = [&](const Fragment& fragment) {
    typename PackCodes<T>::Word codes[kFragmentPacks];
    auto scales = Floats<kFragmentPacks>::all(scale);
    fragment.for_each([&](const Where<T>& where) {
      codes[where.index] = PackCodes<T>::load(entry.bytes, where);
      if (cache.layout != EntryLayout::kTiled || !where.inside) return;
      scales.data[where.index] =
          from_bits(entry.template get<std::uint32_t>(entry.scale_offset(where.column)));
    });
    return Fragment::Values::from([&](int i) {
      const int pack = i / kPackSize<T>;
      return decode_e4m3(codes[pack] >> (i % kPackSize<T> * 8) & 0xFF) * scales[pack];
    });
  };
#pragma unroll 1
  for (Int chunk = 0; chunk < ceil_div(static_cast<Int>(cache.width), kChunkWidth<T>); ++chunk) {
    const Fragment fragment(chunk, cache.width);
    fragment.for_each(
        in_cache ? decode(fragment) : Fragment::Values::all(p.fill_value(slot)),
        [&](const Where<T>& where, const Values<T>& values) { store(out, where, values); });
  }
  if (!in_cache && threadIdx.x == 0) {
    p.faults.report(Fault::of_index(Fault::kSlot, slot, cache.slots));
  }
  if (!p.with_rope()) return;
  T* lane_rope = out.as<T>() + (cache.width + 2 * threadIdx.x) * out.step;
  const auto pair =
      in_cache
          ? Floats<2>::from([&](int i) { return p.rope_value(entry, 2 * threadIdx.x + i, scale); })
          : Floats<2>::all(p.fill_value(slot));
  lane_rope[0] = pair[0];
  lane_rope[out.step] = pair[1];
}

}  // namespace

void latent_gather_cuda(const LatentGatherParams& p, const Queue& queue) {
  const bool vectorized = vectorizable(p.grid, p.out, p.slots, p.cache);
  with_dtype(p.out.first.dtype, [&]<class T> {
    launch(vectorized ? latent_gather_kernel<T, AlignedPackCoord>
                      : latent_gather_kernel<T, AnyPackCoord>,
           one_warp_per_token(p.grid.rows, queue), queue, p);
  });
}

}  // namespace spotweld::dsa
