// The norm for any row: any width, stride and alignment, and FP32 modulation of 16-bit rows.
//
// Threads own the same packs as in resident_kernel.cuh and add them in the same order, so the bits
// are the same, but they loop over them, once for each sum and once for the output. The residual
// sum waits between passes in shared memory, each thread in slots of its own. Packs past that
// buffer compute it again, so nothing is written before the last pass: an output may be an input.
#include <algorithm>
#include <type_traits>

#include "gpu/rows/prefetch.cuh"
#include "norm/norm_steps.hpp"
#include "quant/cuda/fp8_groups.cuh"
#include "quant/cuda/store.cuh"

namespace spotweld {
namespace {

using namespace gpu;

constexpr int kMaxKeptBytes = 46 * 1024;  // With the sums' scratch, under CUDA's default limit.

struct LoopedParams {
  NormParams norm;
  std::int64_t turns;
  int kept_turns;
};

template <class T, StoreFamily kFamily>
__global__ __maxnreg__(80) void looped_norm_kernel(const __grid_constant__ LoopedParams params) {
  const NormParams& p = params.norm;
  pdl_launch_dependents();
  if (team_row<std::int64_t>() >= p.grid.rows) return;
  const RowIndex index = p.grid.locate(team_row<std::int64_t>());
  const NormOperands<Row> rows = operands_of(p, index);
  TeamReducer team;
  // The loops below wait for one operand at a time, so get all of them under way first.
  const std::int64_t block_columns = params.turns * blockDim.x * kPackSize<T>;
  const std::int64_t end = min((blockIdx.y + 1) * block_columns, p.grid.width);
  p.for_each_matrix([&](const Rows& operand) {
    team_prefetch_l2(operand[index], blockIdx.y * block_columns, end);
  });
  pdl_wait();

  const float input_scale = p.load_input_scale();
  const auto reader = [](AnyPack<T> where) {
    return [where](const Row& operand) { return load<T>(operand, where); };
  };
  const auto compute = [&](AnyPack<T> where) {
    return residual_sum(p, rows, input_scale, reader(where));
  };
  const auto for_each_turn = [&](auto run) {
#pragma unroll 1
    for (std::int64_t turn = 0; turn < params.turns; ++turn) {
      run(turn, AnyPack<T>(column_of_turn<T>(blockIdx.y * params.turns + turn), p.grid.width));
    }
  };

  constexpr int kQuads = kPackSize<T> / 4;
  extern __shared__ __align__(16) Floats<4> kept[];
  const auto slot = [&](int turn, int quad) -> Floats<4>& {
    return kept[((turn * kQuads + quad) * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x];
  };
  const auto recall = [&](std::int64_t turn, AnyPack<T> where) {
    if (turn >= params.kept_turns) return compute(where);
    return Values<T>::from([&](int i) { return slot(turn, i / 4)[i % 4]; });
  };

  const auto moments_of = [](AnyPack<T> where, const Values<T>& values) {
    const Values<T> inside = where.inside_or(values, 0);
    return Moments{inside.sum(), inside.sum_of_squares()};
  };
  Moments moments = {};
  for_each_turn([&](std::int64_t turn, AnyPack<T> where) {
    const Values<T> r = compute(where);
    if (!p.out.data) return store(p.residual_out[index], where, r);
    if (turn < params.kept_turns) {
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) slot(turn, quad) = r.template part<4>(quad);
    }
    moments = moments + moments_of(where, r);
  });
  if (!p.out.data) return;

  moments = team.sum(moments);
  const auto pivot = Values<T>::all(second_pivot(p, moments));
  if (team.any_team(pivot[0] != 0)) {
    moments = {};
    for_each_turn([&](std::int64_t turn, AnyPack<T> where) {
      moments = moments + moments_of(where, recall(turn, where) - pivot);
    });
    moments = team.sum(moments);
  }
  const Standardizer standardize(p, moments);

  const auto normalized = [&](AnyPack<T> where, const Values<T>& r) {
    const Values<T> y = modulate(p, rows, standardize(r - pivot), reader(where));
    return Pack<T>::narrow(where.inside_or(y, 0));
  };
  if constexpr (kFamily == StoreFamily::kFp8) {
    write_fp8_groups<T>(p.out, index, p.grid.width, blockIdx.y, gridDim.y, team,
                        [&](AnyPack<T> where) { return normalized(where, compute(where)); });
    if (!p.residual_out) return;
    cluster_sync();  // Other threads read this one's columns, of what may be the same tensor.
    for_each_turn([&](std::int64_t turn, AnyPack<T> where) {
      store(p.residual_out[index], where, recall(turn, where));
    });
  } else {
    const RowFragment<T, 1, AnyPack> first_turn(blockIdx.y * params.turns, p.grid.width);
    std::conditional_t<kFamily == StoreFamily::kPlain, PlainStore<T, AnyPack>,
                       BlockScaledStore<T, AnyPack>>
        out(p.out, index);
    out.begin(first_turn);
    for_each_turn([&](std::int64_t turn, AnyPack<T> where) {
      const Values<T> r = recall(turn, where);
      if (p.residual_out) store(p.residual_out[index], where, r);
      out.put(where, normalized(where, r));
    });
    out.finish(first_turn, team);
  }
}

}  // namespace

void looped_norm(const NormParams& p, const RowTeam& team, const Queue& queue) {
  with_dtype(p.x.first.dtype, [&]<class T> {
    const int turn_bytes = team.threads * team.teams_per_block() * sizeof(Values<T>);
    const int kept_turns = std::min<std::int64_t>(team.packs, kMaxKeptBytes / turn_bytes);
    LaunchShape shape = one_team_per_row(team, p.grid.rows);
    shape.shared_bytes = kept_turns * turn_bytes;
    const Encoding encoding = p.out.encoding;
    launch(encoding == Encoding::kPlain ? looped_norm_kernel<T, StoreFamily::kPlain>
           : encoding == Encoding::kFp8 ? looped_norm_kernel<T, StoreFamily::kFp8>
                                        : looped_norm_kernel<T, StoreFamily::kBlockScaled>,
           shape, queue, {p, team.packs, kept_turns});
  });
}

}  // namespace spotweld
