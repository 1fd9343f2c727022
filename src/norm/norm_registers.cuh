// The fast norm kernel, which holds a row in registers and so reads and writes each byte once.
//
//   r   = residual + x * (gate + gate_bias) * input_scale
//   n   = (r - mean(r)) / sqrt(var(r) + eps), or r / sqrt(mean(r^2) + eps) for RMSNorm
//   out = (n * (weight + weight_offset) + bias) * (1 + scale + scale_bias) + shift + shift_bias
//
// One RowTeam takes a row: part of a warp, a CTA or a cluster, depending on the width. Each thread
// holds kPacks packs, and goes through these phases:
//
//   1. Before pdl_wait(), it computes addresses, and the first wave prefetches its rows to L2.
//   2. It issues the loads of every row operand at once, so that their latencies overlap. It also
//      prefetches a later CTA's row to L2, which keeps memory busy during the reduction.
//   3. It computes r, and the team reduces the moments. LayerNorm reduces a second time if the mean
//      is large (norm_math.hpp).
//   4. It normalizes and modulates its packs, and hands them to the store (quant/cuda/store.cuh).
//
// All arithmetic is FP32. The only roundings to the activation dtype are in the stores of r and
// out, so the moments come from the unrounded r.
//
// The operands must be 16-byte aligned. A row may have up to 262144 elements, or half that if it is
// float32 and modulated, and 8192 if only its modulation is float32. Without clusters the limit is
// 32 KB. Float32 rows of 262144 run below copy bandwidth, because only 14 of their clusters fit on
// an H100 at once, and each row also reads a weight as large as itself.
//
// The timings in the comments below are from an H100, for BF16 rows of 3072.
#pragma once

#include <algorithm>
#include <optional>
#include <type_traits>

#include "gpu/rows/prefetch.cuh"
#include "norm/norm_math.hpp"
#include "norm/norm_variants.cuh"
#include "quant/cuda/store.cuh"

namespace spotweld::gpu {

struct RegisterNormParams {
  NormParams norm;
  PrefetchPlan prefetch;
};

template <class T, int kPacks, NormVariant kVariant, StoreKind kStore>
__global__ __maxnreg__((register_limit<T, kPacks, kVariant, kStore>())) void register_norm_kernel(
    const __grid_constant__ RegisterNormParams params) {
  constexpr bool kEarlyWeights = loads_weights_early(kVariant, kPacks);
  constexpr bool kEarlyModulation = kVariant != NormVariant::kFp32Modulated;
  const NormParams p = specialized<T, kVariant>(params.norm);
  const PrefetchPlan& prefetch = params.prefetch;
  pdl_launch_dependents();
  const auto row = team_row<std::uint32_t>();
  if (row >= static_cast<std::uint32_t>(p.grid.rows)) return;
  TeamReducer team;
  const CompactRowIndex index = p.grid.locate(row);
  const RowFragment<T, kPacks> fragment(blockIdx.y, p.grid.width);
  const auto reader = [](auto where) {
    return [where](const auto& operand) { return load<T>(operand, where); };
  };
  // Operands that all rows share are prefetched by row 0 alone.
  if (prefetch.in_first_wave()) {
    p.for_each_matrix([&](const Rows& rows) {
      if (row == 0 || !rows.broadcast()) prefetch_l2(rows[index], fragment);
    });
    if (row == 0) p.for_each_vector([&](const Row& vector) { prefetch_l2(vector, fragment); });
  }
  // FP32 modulation is loaded only at its use, which should not have to wait for DRAM.
  if (!kEarlyModulation && !prefetch.in_first_wave()) {
    for (const Rows* rows : {&p.gate, &p.scale, &p.shift}) {
      if (!rows->broadcast()) prefetch_l2((*rows)[index], fragment);
    }
  }
  const auto prefetch_later_row = [&] {
    if (!prefetch.looks_ahead()) return;
    p.for_each_matrix(
        [&](const Rows& rows) { prefetch.request_ahead(rows[index], rows, fragment); });
  };
  // The modulated variants prefetch now, because they have no registers to spare after their loads.
  if constexpr (is_modulated(kVariant)) prefetch_later_row();
  const NormOperands<Row> rows = operands_of(p, index);
  // The FP8 store computes its addresses before pdl_wait(), in the variants that can hold them.
  constexpr bool kEarlyStore = kStore == StoreKind::kFp8 && !is_modulated(kVariant);
  std::optional<StoreOf<kStore, T, kPacks>> out;
  if constexpr (kEarlyStore) {
    out.emplace(p.out, index).precompute(fragment, prefetch.in_first_wave());
  }
  pdl_wait();

  // Vectors that are loaded only at their use would miss L1 then, and queue behind the row traffic.
  // Warming L1 here takes 768 rows from 11.2 to 9.8 µs.
  if (!kEarlyWeights && prefetch.in_first_wave()) {
    extern __shared__ std::uint32_t smem_unused[];
    L1Warmer l1(smem_unused);
    p.for_each_vector([&](const Row& vector) { l1.warm(vector, fragment); });
  }
  using Weights = std::conditional_t<kEarlyWeights, FetchedWeights<T, kPacks>, Row>;
  using Modulation = std::conditional_t<kEarlyModulation, FetchedPacks<T, kPacks>, Row>;
  NormOperands<FetchedPacks<T, kPacks>, Weights, Modulation> fetched;
  fetch(fetched.x, rows.x, fragment);
  fetch(fetched.residual, rows.residual, fragment);
  fetch(fetched.gate, rows.gate, fragment);
  fetch(fetched.scale, rows.scale, fragment);
  fetch(fetched.shift, rows.shift, fragment);
  fetch(fetched.weight, rows.weight, fragment);
  fetch(fetched.bias, rows.bias, fragment);
  if constexpr (kEarlyStore) out->begin(fragment);
  if constexpr (!is_modulated(kVariant)) prefetch_later_row();

  // Register pressure peaks here, so the packs are widened to FP32 one at a time.
  const float input_scale = p.load_input_scale();
  auto r = fragment.join(
      [&](auto where) { return residual_sum(p, fetched, input_scale, reader(where)); });
  if constexpr (!kEarlyWeights) cp_async_wait_all();
  const auto store_residual = [&] {
    if (!p.residual_out) return;
    const Row residual_out = p.residual_out[index];
    fragment.for_each(r,
                      [&](auto where, const auto& values) { store(residual_out, where, values); });
  };
  if (!is_modulated(kVariant) || !p.out.data) store_residual();
  if (!p.out.data) return;
  if constexpr (!kEarlyStore) out.emplace(p.out, index).begin(fragment);

  const auto team_moments = [&] {
    Moments moments = {};
    fragment.for_each(r, [&](auto where, const auto& d) {
      if (where.inside) moments = moments + Moments{d.sum(), d.sum_of_squares()};
    });
    return is_rms(kVariant) ? Moments{0, team.sum(moments.squares)} : team.sum(moments);
  };
  Moments moments = team_moments();
  // The modulated variants would spill if they stored r any earlier.
  if constexpr (is_modulated(kVariant)) store_residual();
  if (const float pivot = second_pass_pivot(p, moments);
      !is_rms(kVariant) && team.any_team(pivot != 0)) {
    r = r - r.all(pivot);
    moments = team_moments();
  }
  r = Standardizer(p, moments)(r);

  if constexpr (is_modulated(kVariant) || kEarlyWeights) {
    const auto y = modulate(p, fetched, r, reader(fragment));
    fragment.for_each(
        y, [&](auto where, const auto& values) { out->put(where, Pack<T>::narrow(values)); });
  } else {  // The registers hold the weights of only one pack at a time.
    fragment.for_each(r, [&](auto where, const auto& n) {
      out->put(where, Pack<T>::narrow(modulate(p, fetched, n, reader(where))));
    });
  }
  out->finish(fragment, team);
}

/// Chooses the prefetch distance. The more inputs stream from memory, the more bytes are already in
/// flight and the shorter it can be. With more than three, any prefetch costs 1%.
inline PrefetchPlan plan_prefetch(const NormParams& p, const LaunchShape& shape,
                                  const Queue& queue) {
  int streams = 0;
  p.for_each_matrix([&](const Rows& rows) { streams += !rows.broadcast(); });
  const int distance_bytes = streams == 1   ? PrefetchPlan::kDistanceBytes
                             : streams <= 3 ? PrefetchPlan::kDistanceBytes / 2
                                            : 0;
  PrefetchPlan plan(shape, queue);
  plan.set_distance_bytes(distance_bytes, {&p.x, &p.residual, &p.gate, &p.scale, &p.shift}, p.grid,
                          shape);
  return plan;
}

template <class T, NormVariant kVariant, StoreKind kStore>
void launch_variant(const NormParams& p, const RowTeam& team, const Queue& queue) {
  with_packs<max_packs(kVariant, kDTypeOf<T>)>(team.packs, [&]<int kWanted> {
    // Rows of up to eight packs are seldom quantized or modulated in FP32, so those cases use the
    // two-pack kernel, whose second pack falls outside the row.
    constexpr bool kCommon = kStore == StoreKind::kPlain && kVariant != NormVariant::kFp32Modulated;
    constexpr int kPacks = kCommon ? kWanted : std::max(kWanted, 2);
    LaunchShape shape = one_team_per_row(team, p.grid.rows);
    if (!loads_weights_early(kVariant, kPacks)) {
      int vectors = 0;
      p.for_each_vector([&](const Row& vector) { vectors += vector.present; });
      shape.smem_bytes = L1Warmer::smem_bytes(vectors, kPacks, shape.block);
    }
    launch(register_norm_kernel<T, kPacks, kVariant, kStore>, shape, queue,
           {p, plan_prefetch(p, shape, queue)});
  });
}

template <StoreKind kStore>
void launch_register_norm(const NormParams& p, const RowTeam& team, const Queue& queue) {
  with_dtype(p.x.first.dtype, [&]<class T> {
    switch (variant_of(p)) {
      case NormVariant::kRmsNorm:
        return launch_variant<T, NormVariant::kRmsNorm, kStore>(p, team, queue);
      case NormVariant::kAddRmsNorm:
        return launch_variant<T, NormVariant::kAddRmsNorm, kStore>(p, team, queue);
      case NormVariant::kLayerNorm:
        return launch_variant<T, NormVariant::kLayerNorm, kStore>(p, team, queue);
      case NormVariant::kAddLayerNorm:
        return launch_variant<T, NormVariant::kAddLayerNorm, kStore>(p, team, queue);
      case NormVariant::kModulated:
        return launch_variant<T, NormVariant::kModulated, kStore>(p, team, queue);
      case NormVariant::kFp32Modulated:
        if constexpr (!std::is_same_v<T, float>) {
          launch_variant<T, NormVariant::kFp32Modulated, kStore>(p, team, queue);
        }
    }
  });
}

void register_norm_to_block_scaled(const NormParams& p, const RowTeam& team, const Queue& queue);
void register_norm_to_fp8(const NormParams& p, const RowTeam& team, const Queue& queue);

}  // namespace spotweld::gpu
