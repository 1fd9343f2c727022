// The kernel for the RMSNorms of language models, with or without a residual: a 16-bit matrix of
// up to 8192 columns, a weight of the same dtype, and a plain or E4M3 output.
//
// It has the formula, the phases and the bits of norm_registers.cuh, with one CTA for each row and
// two packs for each thread. That kernel spends a third of its instructions on clusters, grid axes
// and dtypes. They delay a small batch, and with an FP8 output they limit a large one too.
#include "gpu/rows/cta_reducer.cuh"
#include "gpu/rows/prefetch.cuh"
#include "norm/norm_math.hpp"
#include "norm/norm_variants.cuh"

namespace spotweld {
namespace {

using namespace gpu;

constexpr int kMatrixPacks = 2, kSpareCtasPerSm = 8;

struct MatrixNormParams {
  NormParams norm;
  PrefetchPlan prefetch;
};

template <class T, NormVariant kVariant, StoreKind kStore>
__global__ __maxnreg__(adds_residual(kVariant) ? 56 : 40) void matrix_rmsnorm_kernel(
    const __grid_constant__ MatrixNormParams params) {
  NormParams p = specialized<T, kVariant>(params.norm);
  p.weight = assume_dtype<T>(p.weight);
  p.out.fp8 = p.out.fp8.assume_default_format();
  p.out.fp8.rows = 1;
  const PrefetchPlan& prefetch = params.prefetch;
  pdl_launch_dependents();
  CtaReducer team;
  const CompactRowIndex index{blockIdx.x, 0, 0};
  const RowFragment<T, kMatrixPacks> fragment(0, p.grid.width);
  const NormOperands<Row> rows = operands_of(p, index);
  if (prefetch.in_first_wave()) {
    prefetch_l2(rows.x, fragment);
    prefetch_l2(rows.residual, fragment);
    if (blockIdx.x == 0) prefetch_l2(rows.weight, fragment);
  }
  StoreOf<kStore, T, kMatrixPacks> out(p.out, index);
  out.precompute(fragment, prefetch.in_first_wave());
  pdl_wait();

  using Fetched = FetchedPacks<T, kMatrixPacks>;
  NormOperands<Fetched, Fetched> fetched;
  fetch(fetched.x, rows.x, fragment);
  fetch(fetched.residual, rows.residual, fragment);
  fetch(fetched.weight, rows.weight, fragment);
  out.begin(fragment);
  if (prefetch.looks_ahead()) {
    prefetch.request_ahead(rows.x, p.x, fragment);
    prefetch.request_ahead(rows.residual, p.residual, fragment);
  }

  const auto read = [&](const auto& operand) { return load<T>(operand, fragment); };
  const auto r = residual_sum(p, fetched, 1, read);
  float squares = 0;
  fragment.for_each(r, [&](auto where, const auto& values) {
    if (p.residual_out) store(p.residual_out[index], where, values);
    float own = values.sum_of_squares();
    materialize(own);  // A branch around each pack's chain of FMAs would put them in series.
    if (where.inside) squares += own;
  });
  const auto y = modulate(p, fetched, Standardizer(p, {0, team.sum(squares)})(r), read);
  fragment.for_each(
      y, [&](auto where, const auto& values) { out.put(where, Pack<T>::narrow(values)); });
  out.finish(fragment, team);
}

template <class T, StoreKind kStore>
auto matrix_rmsnorm_kernel_for(const NormParams& p) {
  return p.residual ? matrix_rmsnorm_kernel<T, NormVariant::kAddRmsNorm, kStore>
                    : matrix_rmsnorm_kernel<T, NormVariant::kRmsNorm, kStore>;
}

}  // namespace

bool try_matrix_rmsnorm(const NormParams& p, const RowTeam& team, const Queue& queue) {
  const DType dtype = p.x.first.dtype;
  const bool is_plain = p.out.encoding == Encoding::kPlain;
  const bool is_e4m3 =
      p.out.encoding == Encoding::kFp8 && p.out.fp8.default_format && p.out.fp8.rows == 1;
  // Narrow rows usually share a CTA, but a small batch has CTAs to spare.
  const bool fills_cta =
      CtaReducer::takes(team) || (team.teams_per_cta() > 1 && team.threads >= kWarpSize &&
                                  p.grid.rows <= kSpareCtasPerSm * queue.sm_count());
  if (p.statistic != Statistic::kRootMeanSquare || dtype == DType::kFloat32 ||
      p.weight.dtype != dtype || p.grid.rows != p.grid.extent[0] || !(is_plain || is_e4m3) ||
      team.packs != kMatrixPacks || !fills_cta || !fits_register_norm(p, team)) {
    return false;
  }
  const LaunchShape shape{dim3(p.grid.rows), dim3(team.threads)};
  PrefetchPlan prefetch(shape, queue);
  prefetch.set_distance_bytes(PrefetchPlan::kDistanceBytes / (p.residual ? 2 : 1),
                              {&p.x, &p.residual}, p.grid, shape);
  with_half_dtype(dtype, [&]<class T> {
    launch(is_plain ? matrix_rmsnorm_kernel_for<T, StoreKind::kPlain>(p)
                    : matrix_rmsnorm_kernel_for<T, StoreKind::kFp8>(p),
           shape, queue, {p, prefetch});
  });
  return true;
}

}  // namespace spotweld
