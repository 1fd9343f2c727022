// The norm for rows that stay in registers: every byte is read once and written once.
//
// A team takes a row, and each thread kPacks packs of it (gpu/team.hpp). The thread issues the
// loads of all five row operands first, so one trip to memory serves them all, and then runs the
// steps of norm_steps.hpp in FP32. Rounding happens only in the two stores.
//
// Times in the comments are from an H100, for BF16 rows of 3072.
#include <algorithm>
#include <type_traits>

#include "gpu/prefetch.cuh"
#include "norm/norm_steps.hpp"
#include "quant/store.cuh"

namespace spotweld {
namespace {

using namespace gpu;

constexpr int kMaxPacks = 4;

/// The fewest that need no spills, which cost 10%. With 64, an SM holds five rows.
template <class T, int kPacks, class Store>
constexpr int register_limit() {
  if (kPacks != 2) return kPacks == 1 ? 56 : 128;
  return Store::kQuantizes || std::is_same_v<T, __half> ? 80 : 64;
}

/// Which rows are requested ahead of their loads.
struct Prefetch {
  /// These start together, on cold caches, and perhaps while the previous kernel still runs.
  std::uint32_t first_wave;
  /// Any later row is requested by the team this many rows before it, unless that is 0.
  std::uint32_t distance;
  bool to_l2;
};

struct ResidentParams {
  NormParams norm;
  Prefetch prefetch;
};

/// One thread's requests to L2 on behalf of team `row`. What rows share is left to team 0.
__device__ __forceinline__ void prefetch_rows(const NormParams& p, const Prefetch& plan,
                                              std::uint32_t row) {
  const auto request = [&](std::uint32_t wanted) {
    const CompactRowIndex index = p.grid.locate(wanted);
    p.for_each_matrix([&](const Rows& rows) {
      if (wanted == 0 || !rows.broadcast()) bulk_prefetch_l2(rows[index], p.grid.width);
    });
  };
  if (row == 0) p.for_each_vector([&](const Row& v) { bulk_prefetch_l2(v, p.grid.width); });
  if (row < plan.first_wave) request(row);
  const std::uint32_t later = row + plan.distance;
  if (plan.distance != 0 && later >= plan.first_wave && later < p.grid.rows) request(later);
}

template <class T, int kPacks, class Store>
__global__ __maxnreg__((register_limit<T, kPacks, Store>())) void resident_norm_kernel(
    const __grid_constant__ ResidentParams params) {
  const NormParams& p = params.norm;
  release_successor();
  const auto row = team_row<std::uint32_t>();
  if (row >= static_cast<std::uint32_t>(p.grid.rows)) return;
  if (params.prefetch.to_l2 && threadIdx.x == 0) prefetch_rows(p, params.prefetch, row);
  const CompactRowIndex index = p.grid.locate(row);
  const NormOperands<Row> rows = operands_of(p, index);
  const Fragment<T, kPacks> mine{p.grid.width};
  const auto reader = [](auto where) {
    return [where](const auto& operand) { return load<T>(operand, where); };
  };
  wait_for_predecessor();

  // The vectors get no registers until they are used, and a miss then would queue behind the rows'
  // traffic. Warming L1 takes 768 rows from 11.2 to 9.8 µs.
  if (row < params.prefetch.first_wave) {
    L1Warmer l1;
    p.for_each_vector([&](const Row& vector) { l1.warm(vector, mine); });
  }
  NormOperands<Fetched<T, kPacks>> fetched;
  fetch(fetched.x, rows.x, mine);
  fetch(fetched.residual, rows.residual, mine);
  fetch(fetched.gate, rows.gate, mine);
  fetch(fetched.scale, rows.scale, mine);
  fetch(fetched.shift, rows.shift, mine);

  // A pack at a time: this is where the most is live.
  const float input_scale = p.load_input_scale();
  const auto r = mine.join(
      [&](int turn) { return residual_sum(p, fetched, input_scale, reader(mine[turn])); });
  wait_for_copies();
  if (p.residual_out) {
    const Row residual_out = p.residual_out[index];
    mine.for_each(r, [&](auto where, const auto& values) { store(residual_out, where, values); });
  }
  if (!p.out.data) return;
  const Store out(p.out, index);

  __shared__ SumScratch<1> mean_scratch;
  Floats<1> sum = {};
  mine.for_each(r, [&](auto where, const auto& values) {
    if (where.inside) sum = sum + Floats<1>{values.sum()};
  });
  const auto d = r - r.all(team_sum(sum, mean_scratch)[0] * p.inverse_width);

  __shared__ SumScratch<2> moment_scratch;
  Floats<2> moments = {};
  mine.for_each(d, [&](auto where, const auto& values) {
    if (where.inside) moments = moments + Floats<2>{values.sum(), values.sum_of_squares()};
  });
  moments = team_sum(moments, moment_scratch);
  const Standardizer standardize(p, moments[0], moments[1]);

  const auto y = modulate(p, fetched, standardize(d), reader(mine));
  mine.for_each(y, [&](auto where, const auto& values) { out.put(where, values); });
  out.finish();
}

Prefetch plan_prefetch(const NormParams& p, const RowTeam& team, const Queue& queue) {
  constexpr int kThreadsPerMultiprocessor = 1024;  // At 64 registers.
  // With up to three inputs streaming, the resident rows keep too few bytes in flight, and a lead
  // gains up to 2%. With more it loses 1%, and a lead of 10 MB is evicted before it is used.
  constexpr int kMaxStreams = 3;
  constexpr int kLeadBytes = 2'000'000;

  int streams = 0;
  p.for_each_matrix([&](const Rows& rows) { streams += !rows.broadcast(); });
  const auto row_bytes = static_cast<unsigned>(p.grid.width) * size_of(p.x.first.dtype);
  const unsigned teams = queue.multiprocessors() * (kThreadsPerMultiprocessor / team.threads);
  return {.first_wave = teams,
          .distance = streams <= kMaxStreams ? kLeadBytes / (std::max(streams, 1) * row_bytes) : 0,
          .to_l2 = queue.path() == Path::kTuned && team.threads >= kWarpSize};
}

}  // namespace

bool fits_resident_norm(const NormParams& p, const RowTeam& team) {
  const DType dtype = p.x.first.dtype;
  bool fits = team.packs <= kMaxPacks && takes_whole_packs(p.grid, dtype) &&
              takes_whole_packs(p.residual_out) && takes_whole_packs(p.out, dtype);
  p.for_each_matrix([&](const Rows& rows) {
    fits = fits && takes_whole_packs(rows) && (!rows || rows.first.dtype == dtype);
  });
  p.for_each_vector([&](const Row& vector) { fits = fits && vector.aligned_to(kPackBytes); });
  return fits;
}

void resident_norm(const NormParams& p, const RowTeam& team, const Queue& queue) {
  const int packs = team.packs <= 2 ? team.packs : kMaxPacks;
  int vectors = 0;
  p.for_each_vector([&](const Row& vector) { vectors += vector.present; });
  LaunchShape shape = one_team_per_row(team, p.grid.rows);
  shape.shared_bytes = L1Warmer::shared_bytes(vectors, packs, shape.block);

  with_dtype(p.x.first.dtype, [&]<class T> {
    with_store<T, WholePack>(p.out, [&]<class Store> {
      const auto kernel = packs == 1   ? resident_norm_kernel<T, 1, Store>
                          : packs == 2 ? resident_norm_kernel<T, 2, Store>
                                       : resident_norm_kernel<T, kMaxPacks, Store>;
      launch(kernel, shape, queue, {p, plan_prefetch(p, team, queue)});
    });
  });
}

}  // namespace spotweld
