// The kernels that map rows element by element into a store: quantize, and the activations.
//
// Rows are cut into segments, so that even one token fills many SMs, unless an FP8
// scale needs a team for its whole row. A thread issues the loads of all its packs before it maps
// the first.
//
// A Map has kInputs, which is 1 or 2, and kStoresPlain. `map(x, y, has_y)` takes a pack of each
// input and gives one of the result, with zeros where the inputs have them.
#pragma once

#include <cstdint>

#include "gpu/rows/prefetch.cuh"
#include "gpu/rows/segments.cuh"
#include "quant/cuda/fp8_groups.cuh"
#include "quant/cuda/store.cuh"

namespace spotweld::gpu {

template <class Map>
struct Elementwise {
  RowGrid grid;
  Rows x, y;  ///< The second may be absent.
  EncodedRows out;
  Map map;
  Segments segments = {};
  PrefetchPlan prefetch = {};

  template <class T, class Index>
  __device__ __forceinline__ Row second_input(const Index& index) const {
    return Map::kInputs == 2 ? holding<T>(y[index]) : Row{};
  }
};

template <class Map, class T, int kPacks, template <class> class Where, class Store>
__global__ __launch_bounds__(Store::Team::kMaxThreads) void elementwise_kernel(
    const __grid_constant__ Elementwise<Map> p) {
  pdl_launch_dependents();
  const auto [row, segment] = p.segments.template locate<typename Where<T>::Int>();
  if (row >= p.grid.rows) return;
  const auto index = p.grid.locate(row);
  const Row x = required(holding<T>(p.x[index]));
  const Row y = p.template second_input<T>(index);
  typename Store::Team team;
  Store out(p.out, index);
  const RowFragment<T, kPacks, Where> mine(segment + team.block(), p.grid.width, out.skew());
  if (p.prefetch.in_first_wave()) {
    prefetch_l2(x, mine);
    prefetch_l2(y, mine);
  }
  out.look_ahead(mine, p.prefetch.in_first_wave());
  pdl_wait();

  Fetched<T, kPacks> xs, ys;
  fetch(xs, x, mine);
  fetch(ys, y, mine);
  out.begin(mine);
  if (p.prefetch.leads()) {
    p.prefetch.request_ahead(x, p.x, mine);
    p.prefetch.request_ahead(y, p.y, mine);
  }
  mine.for_each([&](const Where<T>& where) {
    out.put(where, p.map(xs.packs[where.turn], ys.packs[where.turn], y.present));
  });
  out.finish(mine, team);
}

template <class Map, class T>
__global__ __launch_bounds__(RowTeam::kMaxThreads) void elementwise_groups_kernel(
    const __grid_constant__ Elementwise<Map> p) {
  pdl_launch_dependents();
  const auto [row, segment] = p.segments.template locate<std::int64_t>();
  if (row >= p.grid.rows) return;
  const RowIndex index = p.grid.locate(row);
  const Row x = p.x[index];
  const Row y = p.template second_input<T>(index);
  TeamReducer team;
  pdl_wait();
  write_fp8_groups<T>(p.out, index, p.grid.width, segment + team.block(),
                      p.segments.blocks_in_row(), team, [&](const AnyPack<T>& where) {
                        const Pack<T> first = load_pack<T>(x, where);
                        return p.map(first, y ? load_pack<T>(y, where) : first, y.present);
                      });
}

/// Chooses a kernel for a call with rows of T, and its teams.
template <class Map, class T>
class ElementwiseLauncher {
 public:
  ElementwiseLauncher(const Elementwise<Map>& p, const Queue& queue) : p_(p), queue_(queue) {}

  void operator()() {
    const bool whole = takes_whole_packs(p_.grid, kDType) && takes_whole_packs(p_.x) &&
                       takes_whole_packs(p_.y) && takes_whole_packs(p_.out, kDType);
    if (p_.out.encoding == Encoding::kFp8) {
      if (!whole || !try_fp8_store()) launch_fp8_groups();
    } else if (whole) {
      with_packs<kStreamingPacks>(streaming_packs(),
                                  [&]<int kPacks> { launch_segments<kPacks, WholePack>(packs_); });
    } else {
      launch_segments<kStreamingPacks, AnyPack>(packs_ + 1);  // A skew may add a pack.
    }
  }

 private:
  static constexpr DType kDType = kDTypeOf<T>;
  static constexpr int kResidentThreads = 2048;
  static constexpr int kMaxPacks = 4;
  static constexpr int kStreamingPacks = kMaxPacks / Map::kInputs;

  /// One pack to a thread is the fastest, until the rate of starting blocks would be the limit.
  int streaming_packs() const {
    const std::int64_t resident = queue_.sm_count() * kResidentThreads;
    if (p_.grid.rows * packs_ <= resident * (p_.out.encoding == Encoding::kPlain ? 8 : 1)) return 1;
    return packs_ < kMaxPacks * kWarpSize ? 2 : kStreamingPacks;
  }

  /// A small batch is spread over clusters of small blocks, which takes up to a third off its time.
  RowTeam row_team() const {
    constexpr int kBlockThreads = 512;
    const std::int64_t load = p_.grid.rows * packs_ / queue_.sm_count();
    const bool small = load <= 4 * kResidentThreads;
    const int blocks = queue_.cluster_blocks();
    int each = load <= kResidentThreads / 2       ? 1
               : small || packs_ <= 2 * kWarpSize ? 2
                                                  : kStreamingPacks;
    while (each < kMaxPacks && packs_ > each * kBlockThreads * (small ? blocks : 1)) each *= 2;
    const int threads = load <= kResidentThreads / 4 ? 128 : small ? 256 : kBlockThreads;
    return RowTeam::covering(packs_, each, threads, blocks);
  }

  bool try_fp8_store() {
    const bool by_row = Fp8Spans::of<T>(p_.out).by_team;
    p_.segments = by_row ? Segments(row_team()) : Segments(packs_, streaming_packs());
    const RowTeam& team = p_.segments.team();
    if (team.packs > kMaxPacks || !fits_fp8_store(p_.out, kDType, team.threads)) return false;
    with_packs<kMaxPacks>(team.packs, [&]<int kPacks> {
      launch_prefetching(elementwise_kernel<Map, T, kPacks, WholePack, Fp8Store<T, kPacks>>);
    });
    return true;
  }

  void launch_fp8_groups() {
    constexpr int kRounds = 2;
    const Fp8Spans spans = Fp8Spans::of<T>(p_.out);
    const std::int64_t lanes = ceil_div(p_.grid.width, spans.columns) * spans.lanes<T>();
    p_.segments = spans.by_team ? Segments(row_team()) : Segments(lanes, kRounds);
    launch(elementwise_groups_kernel<Map, T>, p_.segments.shape(p_.grid.rows), queue_, p_);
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

  void launch_prefetching(void (*kernel)(Elementwise<Map>)) {
    const LaunchShape shape = p_.segments.shape(p_.grid.rows);
    p_.prefetch = PrefetchPlan(shape, queue_, kResidentThreads);
    p_.prefetch.lead_by_bytes(PrefetchPlan::kLeadBytes, {&p_.x, &p_.y}, p_.grid, shape);
    launch(kernel, shape, queue_, p_);
  }

  Elementwise<Map> p_;
  const Queue& queue_;
  std::int64_t packs_ = packs_in(p_.grid.width, kDType);
};

template <class Map>
void launch_elementwise(const Elementwise<Map>& p, const Queue& queue) {
  with_dtype(p.x.first.dtype, [&]<class T> { ElementwiseLauncher<Map, T>(p, queue)(); });
}

}  // namespace spotweld::gpu
