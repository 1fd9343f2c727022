// out = function(x) * up, element by element, in FP32 with one rounding.
//
// Rows are cut into segments, so that even one token fills many multiprocessors. A thread issues
// the loads of all its packs before it computes the first.
#include "activation/activation_functions.hpp"
#include "gpu/prefetch.cuh"
#include "gpu/segments.cuh"
#include "quant/store.cuh"

namespace spotweld {
namespace {

using namespace gpu;

constexpr int kResidentThreads = 2048;

struct StreamingParams {
  ActivationParams activation;
  Segments segments;
  PrefetchPlan prefetch;
};

template <class T, int kPacks, template <class> class Where, class Store>
__global__ __launch_bounds__(Segments::kMaxThreads) void activation_kernel(
    const __grid_constant__ StreamingParams params) {
  using Int = typename Where<T>::Int;
  const ActivationParams& p = params.activation;
  release_successor();
  const auto [row, segment] = params.segments.locate<Int>();
  if (row >= p.grid.rows) return;
  const auto index = p.grid.locate(row);
  const Row x = required(holding<T>(p.x[index]));
  const Row up = holding<T>(p.up[index]);
  Store out(p.out, index);
  const Fragment<T, kPacks, Where> mine(segment, p.grid.width, out.skew());
  if (params.prefetch.in_first_wave()) {
    prefetch_l2(x, mine);
    prefetch_l2(up, mine);
  }
  wait_for_predecessor();

  Fetched<T, kPacks> fetched_x;
  Fetched<T, kPacks> fetched_up;
  fetch(fetched_x, x, mine);
  fetch(fetched_up, up, mine);
  if (params.prefetch.leads()) {
    params.prefetch.request_ahead(x, p.x, mine);
    params.prefetch.request_ahead(up, p.up, mine);
  }
  out.begin();
  mine.for_each([&](const Where<T>& where) {
    Values<T> y = activate(p.function, load<T>(fetched_x, where));
    if (up) y = y * load<T>(fetched_up, where);
    out.put(where, y);  // Every function takes 0 to 0, as a quantizing store needs past the end.
  });
  if (segment == 0) out.finish();
}

template <class T, int kPacks, template <class> class Where>
void launch_as(const ActivationParams& p, std::int64_t packs_in_row, const Queue& queue) {
  const Segments segments(packs_in_row, kPacks);
  const LaunchShape shape = segments.shape(p.grid.rows);
  PrefetchPlan prefetch(shape, queue, kResidentThreads);
  prefetch.lead_by_bytes(PrefetchPlan::kLeadBytes, {&p.x, &p.up}, p.grid, shape);
  with_store<T, Where>(p.out, [&]<class Store> {
    launch(activation_kernel<T, kPacks, Where, Store>, shape, queue, {p, segments, prefetch});
  });
}

}  // namespace

void activation_cuda(const ActivationParams& p, const Queue& queue) {
  const DType dtype = p.x.first.dtype;
  const std::int64_t packs = packs_in(p.grid.width, dtype);
  const bool whole = takes_whole_packs(p.grid, dtype) && takes_whole_packs(p.x) &&
                     takes_whole_packs(p.up) && takes_whole_packs(p.out, dtype);
  // One pack to a thread is the fastest, until the rate of starting blocks would be the limit.
  const bool small = p.grid.rows * packs <= queue.multiprocessors() * kResidentThreads * 8;
  with_dtype(dtype, [&]<class T> {
    if (!whole) return launch_as<T, 2, AnyPack>(p, packs + 1, queue);  // A skew may add a pack.
    with_packs<2>(small ? 1 : 2,
                  [&]<int kPacks> { launch_as<T, kPacks, WholePack>(p, packs, queue); });
  });
}

}  // namespace spotweld
