// The kernels that apply an element-wise map to rows and write the result through a store
// (store.cuh). quantize and the activations are built on them.
//
// Each row is cut into segments with one team per segment, so that even a single token occupies
// many SMs. If the row has one dynamic FP8 scale, a single team takes all of it instead. A thread
// issues the loads of all its packs before it maps the first, which keeps them in flight together.
//
// A Map provides:
//
//   kInputs            The number of inputs, 1 or 2.
//   kStoresPlain       Whether to compile the kernels for an unquantized output.
//   map(x, y, has_y)   The result for one pack of each input. It must map zeros to zeros, because
//                      columns past the end of a row load as zero and count toward the amax.
#pragma once

#include <cstdint>

#include "gpu/rows/prefetch.cuh"
#include "gpu/rows/segments.cuh"
#include "quant/cuda/fp8_generic.cuh"
#include "quant/cuda/store.cuh"

namespace spotweld::gpu {

template <class Map>
struct ElementwiseParams {
  RowGrid grid;
  Rows x, y;  ///< `y` may be absent.
  EncodedRows out;
  Map map;
  Segments segments = {};
  PrefetchPlan prefetch = {};

  template <class T, class Index>
  __device__ __forceinline__ Row second_input(const Index& index) const {
    return Map::kInputs == 2 ? assume_dtype<T>(y[index]) : Row{};
  }
};

/// Each thread maps kPacks packs of one segment.
template <class Map, class T, int kPacks, template <class> class Where, class Store>
__global__ __launch_bounds__(Store::Team::kMaxThreads) void elementwise_kernel(
    const __grid_constant__ ElementwiseParams<Map> p) {
  pdl_launch_dependents();
  const auto [row, segment] = p.segments.template locate<typename Where<T>::Int>();
  if (row >= p.grid.rows) return;
  const auto index = p.grid.locate(row);
  const Row x = assume_present(assume_dtype<T>(p.x[index]));
  const Row y = p.template second_input<T>(index);
  typename Store::Team team;
  Store out(p.out, index);
  const RowFragment<T, kPacks, Where> fragment(segment + team.cta_rank(), p.grid.width, out.skew());
  if (p.prefetch.in_first_wave()) {
    prefetch_l2(x, fragment);
    prefetch_l2(y, fragment);
  }
  out.precompute(fragment, p.prefetch.in_first_wave());
  pdl_wait();

  FetchedPacks<T, kPacks> xs, ys;
  fetch(xs, x, fragment);
  fetch(ys, y, fragment);
  out.begin(fragment);
  if (p.prefetch.looks_ahead()) {
    p.prefetch.request_ahead(x, p.x, fragment);
    p.prefetch.request_ahead(y, p.y, fragment);
  }
  fragment.for_each([&](const Where<T>& where) {
    out.put(where, p.map(xs.packs[where.index], ys.packs[where.index], y.present));
  });
  out.finish(fragment, team);
}

/// The kernel for the FP8 outputs that Fp8Store does not handle.
template <class Map, class T>
__global__ __launch_bounds__(RowTeam::kMaxThreads) void elementwise_fp8_generic_kernel(
    const __grid_constant__ ElementwiseParams<Map> p) {
  pdl_launch_dependents();
  const auto [row, segment] = p.segments.template locate<std::int64_t>();
  if (row >= p.grid.rows) return;
  const RowIndex index = p.grid.locate(row);
  const Row x = p.x[index];
  const Row y = p.template second_input<T>(index);
  TeamReducer team;
  pdl_wait();
  write_fp8_generic<T>(p.out, index, p.grid.width, segment + team.cta_rank(),
                       p.segments.ctas_per_row(), team, [&](const AnyPackCoord<T>& where) {
                         const Pack<T> first = load_pack<T>(x, where);
                         return p.map(first, y ? load_pack<T>(y, where) : first, y.present);
                       });
}

/// Chooses the kernel and the team size for rows of T, and launches it.
template <class Map, class T>
class ElementwiseLauncher {
 public:
  ElementwiseLauncher(const ElementwiseParams<Map>& p, const Queue& queue) : p_(p), queue_(queue) {}

  void operator()() {
    const bool aligned = takes_aligned_packs(p_.grid, kDType) && takes_aligned_packs(p_.x) &&
                         takes_aligned_packs(p_.y) && takes_aligned_packs(p_.out, kDType);
    if (p_.out.encoding == Encoding::kFp8) {
      if (!aligned || !try_fp8_store()) launch_fp8_generic();
    } else if (aligned) {
      with_packs<kSegmentPacks>(segment_packs_per_thread(), [&]<int kPacks> {
        launch_segments<kPacks, AlignedPackCoord>(packs_);
      });
    } else {
      launch_segments<kSegmentPacks, AnyPackCoord>(packs_ + 1);  // A skew may add a pack.
    }
  }

 private:
  static constexpr DType kDType = kDTypeOf<T>;
  static constexpr int kThreadsPerSm = 2048;
  static constexpr int kMaxPacks = 4;
  static constexpr int kSegmentPacks = kMaxPacks / Map::kInputs;

  /// Packs per thread. One is fastest until the rate at which the GPU launches CTAs becomes the
  /// limit.
  int segment_packs_per_thread() const {
    const std::int64_t threads_per_wave = queue_.sm_count() * kThreadsPerSm;
    if (p_.grid.rows * packs_ <= threads_per_wave * (p_.out.encoding == Encoding::kPlain ? 8 : 1)) {
      return 1;
    }
    return packs_ < kMaxPacks * kWarpSize ? 2 : kSegmentPacks;
  }

  /// The team for a row with one dynamic FP8 scale. A small batch is spread over clusters of small
  /// CTAs, which saves up to a third of its time.
  RowTeam row_team() const {
    constexpr int kCtaThreads = 512;
    const std::int64_t packs_per_sm = p_.grid.rows * packs_ / queue_.sm_count();
    const bool small = packs_per_sm <= 4 * kThreadsPerSm;
    const int max_ctas = queue_.max_cluster_size();
    int packs_per_thread = packs_per_sm <= kThreadsPerSm / 2  ? 1
                           : small || packs_ <= 2 * kWarpSize ? 2
                                                              : kSegmentPacks;
    while (packs_per_thread < kMaxPacks &&
           packs_ > packs_per_thread * kCtaThreads * (small ? max_ctas : 1)) {
      packs_per_thread *= 2;
    }
    const int threads = packs_per_sm <= kThreadsPerSm / 4 ? 128 : small ? 256 : kCtaThreads;
    return RowTeam::covering(packs_, packs_per_thread, threads, max_ctas);
  }

  bool try_fp8_store() {
    const bool by_row = Fp8Spans::of<T>(p_.out).by_team;
    p_.segments = by_row ? Segments(row_team()) : Segments(packs_, segment_packs_per_thread());
    const RowTeam& team = p_.segments.team();
    if (team.packs > kMaxPacks || !fits_fp8_store(p_.out, kDType, team.threads)) return false;
    with_packs<kMaxPacks>(team.packs, [&]<int kPacks> {
      launch_prefetching(elementwise_kernel<Map, T, kPacks, AlignedPackCoord, Fp8Store<T, kPacks>>);
    });
    return true;
  }

  void launch_fp8_generic() {
    constexpr int kIters = 2;
    const Fp8Spans spans = Fp8Spans::of<T>(p_.out);
    const std::int64_t lanes = ceil_div(p_.grid.width, spans.columns) * spans.lanes<T>();
    p_.segments = spans.by_team ? Segments(row_team()) : Segments(lanes, kIters);
    launch(elementwise_fp8_generic_kernel<Map, T>, p_.segments.shape(p_.grid.rows), queue_, p_);
  }

  template <int kPacks, template <class> class Where>
  void launch_segments(std::int64_t packs) {
    p_.segments = Segments(packs, kPacks);
    if constexpr (Map::kStoresPlain) {
      if (p_.out.encoding == Encoding::kPlain) {
        return launch_prefetching(elementwise_kernel<Map, T, kPacks, Where, PlainStore<T, Where>>);
      }
    }
    launch_prefetching(elementwise_kernel<Map, T, kPacks, Where, BlockScaledStore<T, Where>>);
  }

  void launch_prefetching(void (*kernel)(ElementwiseParams<Map>)) {
    const LaunchShape shape = p_.segments.shape(p_.grid.rows);
    p_.prefetch = PrefetchPlan(shape, queue_, kThreadsPerSm);
    p_.prefetch.set_distance_bytes(PrefetchPlan::kDistanceBytes, {&p_.x, &p_.y}, p_.grid, shape);
    launch(kernel, shape, queue_, p_);
  }

  ElementwiseParams<Map> p_;
  const Queue& queue_;
  std::int64_t packs_ = packs_in(p_.grid.width, kDType);
};

template <class Map>
void launch_elementwise(const ElementwiseParams<Map>& p, const Queue& queue) {
  with_dtype(p.x.first.dtype, [&]<class T> { ElementwiseLauncher<Map, T>(p, queue)(); });
}

}  // namespace spotweld::gpu
