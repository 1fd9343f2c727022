// latent_gather on the GPU: out = code * scale, in FP32 and then rounded to the output's dtype.
//
// A warp takes a token (warp_per_token.cuh), and loads all of a run before it stores any.
#include "kv_cache/latent_params.hpp"
#include "kv_cache/warp_per_token.cuh"
#include "quant/cuda/codes.cuh"

namespace spotweld::dsa {
namespace {

using namespace gpu;

template <class T, template <class> class Where>
__global__ __launch_bounds__(kMaxBlockThreads) void latent_gather_kernel(
    const __grid_constant__ GatherParams p) {
  using Run = RowFragment<T, kRunPacks, Where>;
  using Int = typename Run::Int;
  const PagedCache& cache = p.cache;
  pdl_launch_dependents();
  const auto token = team_row<Int>();
  if (token >= static_cast<Int>(p.grid.rows)) return;
  const auto index = locate_token<kIsRegular<T, Where>>(p.grid, token);
  const Row out = p.out[index];
  const Row slot_row = p.slots[index];
  pdl_wait();

  const std::int64_t slot = slot_row.index_at(0);
  const float scale = cache.load_scale();
  const bool held = cache.holds(slot);
  const auto entry = cache.entry<kIsRegular<T, Where>>(slot);

  const auto decode = [&](const Run& run) {
    typename PackCodes<T>::Word codes[kRunPacks];
    auto scales = Floats<kRunPacks>::all(scale);
    run.for_each([&](const Where<T>& where) {
      codes[where.turn] = PackCodes<T>::load(entry.bytes, where);
      if (cache.layout != EntryLayout::kTiled || !where.inside) return;
      scales.data[where.turn] =
          from_bits(entry.template get<std::uint32_t>(entry.scale_at(where.column)));
    });
    return Run::Values::from([&](int i) {
      const int turn = i / kPackSize<T>;
      return decode_e4m3(codes[turn] >> (i % kPackSize<T> * 8) & 0xFF) * scales[turn];
    });
  };
#pragma unroll 1
  for (Int number = 0; number < ceil_div(static_cast<Int>(cache.width), kRunWidth<T>); ++number) {
    const Run run(number, cache.width);
    run.for_each(
        held ? decode(run) : Run::Values::all(p.filler(slot)),
        [&](const Where<T>& where, const Values<T>& values) { store(out, where, values); });
  }
  if (!held && threadIdx.x == 0) p.faults.report(Fault::of_index(Fault::kSlot, slot, cache.slots));
  if (!p.with_rope()) return;
  T* my_rope = out.as<T>() + (cache.width + 2 * threadIdx.x) * out.step;
  const auto pair =
      held ? Floats<2>::from([&](int i) { return p.rope_value(entry, 2 * threadIdx.x + i, scale); })
           : Floats<2>::all(p.filler(slot));
  my_rope[0] = pair[0];
  my_rope[out.step] = pair[1];
}

}  // namespace

void latent_gather_cuda(const GatherParams& p, const Queue& queue) {
  const bool whole = regular(p.grid, p.out, p.slots, p.cache);
  with_dtype(p.out.first.dtype, [&]<class T> {
    launch(whole ? latent_gather_kernel<T, WholePack> : latent_gather_kernel<T, AnyPack>,
           one_warp_per_token(p.grid.rows, queue), queue, p);
  });
}

}  // namespace spotweld::dsa
