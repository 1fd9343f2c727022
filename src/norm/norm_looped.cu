// The generic norm kernel. It takes any width, stride and alignment, with any output. It is
// instruction-bound, and runs at under half of copy bandwidth.
//
// The formula and the rounding are those of norm_registers.cuh. Each thread owns the same packs as
// it would there and sums them in the same order, so the results are bit-identical. But here a
// thread loops over its packs, once or twice for the moments and once more for the output.
//
// Between passes, the residual sum is cached in FP32 in smem, where each thread has private slots.
// Packs beyond the cache are recomputed from the inputs. An output may alias an input, so nothing
// is written before the last pass.
#include <algorithm>
#include <type_traits>

#include "gpu/rows/prefetch.cuh"
#include "norm/norm_math.hpp"
#include "quant/cuda/fp8_generic.cuh"
#include "quant/cuda/store.cuh"

namespace spotweld {
namespace {

using namespace gpu;

/// Together with the TeamReducer's smem, this stays under CUDA's default limit of 48 KB.
constexpr int kMaxCacheBytes = 46 * 1024;

struct LoopedNormParams {
  NormParams norm;
  std::int64_t iters;  ///< Packs per thread.
  int cached_iters;    ///< How many of those fit in the cache.
};

template <class T, StoreKind kStore>
__global__ __maxnreg__(80) void looped_norm_kernel(
    const __grid_constant__ LoopedNormParams params) {
  const NormParams& p = params.norm;
  pdl_launch_dependents();
  if (team_row<std::int64_t>() >= p.grid.rows) return;
  const RowIndex index = p.grid.locate(team_row<std::int64_t>());
  const NormOperands<Row> rows = operands_of(p, index);
  TeamReducer team;
  // The loops below wait for one operand at a time, so all operands are prefetched to L2 first.
  const std::int64_t cta_columns = params.iters * blockDim.x * kPackSize<T>;
  const std::int64_t end = min((blockIdx.y + 1) * cta_columns, p.grid.width);
  p.for_each_matrix([&](const Rows& operand) {
    team_prefetch_l2(operand[index], blockIdx.y * cta_columns, end);
  });
  pdl_wait();

  const float input_scale = p.load_input_scale();
  const auto reader = [](AnyPackCoord<T> where) {
    return [where](const Row& operand) { return load<T>(operand, where); };
  };
  const auto compute_sum = [&](AnyPackCoord<T> where) {
    return residual_sum(p, rows, input_scale, reader(where));
  };
  const auto for_each_pack = [&](auto run) {
#pragma unroll 1
    for (std::int64_t iter = 0; iter < params.iters; ++iter) {
      run(iter, AnyPackCoord<T>(pack_column<T>(blockIdx.y * params.iters + iter), p.grid.width));
    }
  };

  // The cache holds 16-byte vectors, with adjacent threads adjacent, to avoid bank conflicts.
  constexpr int kQuads = kPackSize<T> / 4;
  extern __shared__ __align__(16) Floats<4> smem_cache[];
  const auto slot = [&](int iter, int quad) -> Floats<4>& {
    return smem_cache[((iter * kQuads + quad) * blockDim.y + threadIdx.y) * blockDim.x +
                      threadIdx.x];
  };
  const auto cached_sum = [&](std::int64_t iter, AnyPackCoord<T> where) {
    if (iter >= params.cached_iters) return compute_sum(where);
    return Values<T>::from([&](int i) { return slot(iter, i / 4)[i % 4]; });
  };

  const auto moments_of = [](AnyPackCoord<T> where, const Values<T>& values) {
    const Values<T> inside = where.inside_or(values, 0);
    return Moments{inside.sum(), inside.sum_of_squares()};
  };
  Moments moments = {};
  for_each_pack([&](std::int64_t iter, AnyPackCoord<T> where) {
    const Values<T> r = compute_sum(where);
    if (!p.out.data) return store(p.residual_out[index], where, r);
    if (iter < params.cached_iters) {
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) slot(iter, quad) = r.template part<4>(quad);
    }
    moments = moments + moments_of(where, r);
  });
  if (!p.out.data) return;

  moments = team.sum(moments);
  const auto pivot = Values<T>::all(second_pass_pivot(p, moments));
  if (team.any_team(pivot[0] != 0)) {
    moments = {};
    for_each_pack([&](std::int64_t iter, AnyPackCoord<T> where) {
      moments = moments + moments_of(where, cached_sum(iter, where) - pivot);
    });
    moments = team.sum(moments);
  }
  const Standardizer standardize(p, moments);

  const auto normalized = [&](AnyPackCoord<T> where, const Values<T>& r) {
    const Values<T> y = modulate(p, rows, standardize(r - pivot), reader(where));
    return Pack<T>::narrow(where.inside_or(y, 0));
  };
  if constexpr (kStore == StoreKind::kFp8) {
    write_fp8_generic<T>(
        p.out, index, p.grid.width, blockIdx.y, gridDim.y, team,
        [&](AnyPackCoord<T> where) { return normalized(where, compute_sum(where)); });
    if (!p.residual_out) return;
    // write_fp8_generic assigns the columns to different threads. All of them must finish reading
    // the inputs before residual_out, which may alias one, is written.
    cluster_sync();
    for_each_pack([&](std::int64_t iter, AnyPackCoord<T> where) {
      store(p.residual_out[index], where, cached_sum(iter, where));
    });
  } else {
    const RowFragment<T, 1, AnyPackCoord> first_pack(blockIdx.y * params.iters, p.grid.width);
    std::conditional_t<kStore == StoreKind::kPlain, PlainStore<T, AnyPackCoord>,
                       BlockScaledStore<T, AnyPackCoord>>
        out(p.out, index);
    out.begin(first_pack);
    for_each_pack([&](std::int64_t iter, AnyPackCoord<T> where) {
      const Values<T> r = cached_sum(iter, where);
      if (p.residual_out) store(p.residual_out[index], where, r);
      out.put(where, normalized(where, r));
    });
    out.finish(first_pack, team);
  }
}

}  // namespace

void looped_norm(const NormParams& p, const RowTeam& team, const Queue& queue) {
  with_dtype(p.x.first.dtype, [&]<class T> {
    const int bytes_per_iter = team.threads * team.teams_per_cta() * sizeof(Values<T>);
    const int cached_iters = std::min<std::int64_t>(team.packs, kMaxCacheBytes / bytes_per_iter);
    LaunchShape shape = one_team_per_row(team, p.grid.rows);
    shape.smem_bytes = cached_iters * bytes_per_iter;
    const Encoding encoding = p.out.encoding;
    launch(encoding == Encoding::kPlain ? looped_norm_kernel<T, StoreKind::kPlain>
           : encoding == Encoding::kFp8 ? looped_norm_kernel<T, StoreKind::kFp8>
                                        : looped_norm_kernel<T, StoreKind::kBlockScaled>,
           shape, queue, {p, team.packs, cached_iters});
  });
}

}  // namespace spotweld
