// The norm for rows that stay in registers: every byte is read once and written once.
//
// A team takes a row, and each thread kPacks packs of it (gpu/rows/team.hpp). The thread issues the
// loads of all row operands first, so one trip to memory serves them all, and then runs the steps
// of norm_steps.hpp in FP32. Rounding happens only in the two stores.
//
// Figures in the comments are from an H100, for BF16 rows of 3072.
#pragma once

#include <algorithm>
#include <optional>
#include <type_traits>

#include "gpu/rows/prefetch.cuh"
#include "norm/norm_forms.cuh"
#include "norm/norm_steps.hpp"
#include "quant/cuda/store.cuh"

namespace spotweld::gpu {

struct ResidentParams {
  NormParams norm;
  PrefetchPlan prefetch;
};

template <class T, int kPacks, Form kForm, StoreFamily kFamily>
__global__ __maxnreg__((register_limit<T, kPacks, kForm, kFamily>())) void resident_norm_kernel(
    const __grid_constant__ ResidentParams params) {
  constexpr bool kEarlyWeights = fetches_weights(kForm, kPacks);
  const NormParams p = specialized<T, kForm>(params.norm);
  const PrefetchPlan& prefetch = params.prefetch;
  pdl_launch_dependents();
  const auto row = team_row<std::uint32_t>();
  if (row >= static_cast<std::uint32_t>(p.grid.rows)) return;
  TeamReducer team;
  const CompactRowIndex index = p.grid.locate(row);
  const RowFragment<T, kPacks> mine(blockIdx.y, p.grid.width);
  const auto reader = [](auto where) {
    return [where](const auto& operand) { return load<T>(operand, where); };
  };
  if (prefetch.in_first_wave()) {  // What all rows share is left to the first.
    p.for_each_matrix([&](const Rows& rows) {
      if (row == 0 || !rows.broadcast()) prefetch_l2(rows[index], mine);
    });
    if (row == 0) p.for_each_vector([&](const Row& vector) { prefetch_l2(vector, mine); });
  }
  const auto request_ahead = [&] {
    if (!prefetch.leads()) return;
    p.for_each_matrix([&](const Rows& rows) { prefetch.request_ahead(rows[index], rows, mine); });
  };
  if constexpr (kForm == Form::kModulated) request_ahead();  // Later it would have no registers.
  const NormOperands<Row> rows = operands_of(p, index);
  // An FP8 store has steps of its own to hide, in the forms that have the registers for that.
  constexpr bool kEarlyStore = kFamily == StoreFamily::kFp8 && kForm != Form::kModulated;
  std::optional<StoreOf<kFamily, T, kPacks>> out;
  if constexpr (kEarlyStore) out.emplace(p.out, index).look_ahead(mine, prefetch.in_first_wave());
  pdl_wait();

  // Vectors that get no registers until they are used would miss then, and queue behind the rows'
  // traffic. Warming L1 takes 768 rows from 11.2 to 9.8 µs.
  if (!kEarlyWeights && prefetch.in_first_wave()) {
    extern __shared__ std::uint32_t discarded[];
    L1Warmer l1(discarded);
    p.for_each_vector([&](const Row& vector) { l1.warm(vector, mine); });
  }
  using Weights = std::conditional_t<kEarlyWeights, FetchedWeights<T, kPacks>, Row>;
  NormOperands<Fetched<T, kPacks>, Weights> fetched;
  fetch(fetched.x, rows.x, mine);
  fetch(fetched.residual, rows.residual, mine);
  fetch(fetched.gate, rows.gate, mine);
  fetch(fetched.scale, rows.scale, mine);
  fetch(fetched.shift, rows.shift, mine);
  if constexpr (kEarlyWeights) {
    fetch(fetched.weight, rows.weight, mine);
    fetch(fetched.bias, rows.bias, mine);
  } else {
    fetched.weight = rows.weight;
    fetched.bias = rows.bias;
  }
  if constexpr (kEarlyStore) out->begin(mine);
  if constexpr (kForm != Form::kModulated) request_ahead();

  // A pack at a time: this is where the most is live.
  const float input_scale = p.load_input_scale();
  auto r =
      mine.join([&](auto where) { return residual_sum(p, fetched, input_scale, reader(where)); });
  if constexpr (!kEarlyWeights) cp_async_wait_all();
  const auto store_sum = [&] {
    if (!p.residual_out) return;
    const Row residual_out = p.residual_out[index];
    mine.for_each(r, [&](auto where, const auto& values) { store(residual_out, where, values); });
  };
  if (kForm != Form::kModulated || !p.out.data) store_sum();
  if (!p.out.data) return;
  if constexpr (!kEarlyStore) out.emplace(p.out, index).begin(mine);

  const auto team_moments = [&] {
    Moments moments = {};
    mine.for_each(r, [&](auto where, const auto& d) {
      if (where.inside) moments = moments + Moments{d.sum(), d.sum_of_squares()};
    });
    return is_rms(kForm) ? Moments{0, team.sum(moments.squares)} : team.sum(moments);
  };
  Moments moments = team_moments();
  if constexpr (kForm == Form::kModulated) store_sum();  // Any earlier, it would spill.
  if (const float pivot = second_pivot(p, moments); !is_rms(kForm) && team.any_team(pivot != 0)) {
    r = r - r.all(pivot);
    moments = team_moments();
  }
  r = Standardizer(p, moments)(r);

  if constexpr (kForm == Form::kModulated || kEarlyWeights) {
    const auto y = modulate(p, fetched, r, reader(mine));
    mine.for_each(
        y, [&](auto where, const auto& values) { out->put(where, Pack<T>::narrow(values)); });
  } else {  // There are registers for only one pack's weights.
    mine.for_each(r, [&](auto where, const auto& n) {
      out->put(where, Pack<T>::narrow(modulate(p, fetched, n, reader(where))));
    });
  }
  out->finish(mine, team);
}

inline PrefetchPlan plan_prefetch(const NormParams& p, const LaunchShape& shape,
                                  const Queue& queue) {
  // The more inputs stream, the less of a lead they need. With over three, any loses 1%.
  int streams = 0;
  p.for_each_matrix([&](const Rows& rows) { streams += !rows.broadcast(); });
  const int lead = streams == 1   ? PrefetchPlan::kLeadBytes
                   : streams <= 3 ? PrefetchPlan::kLeadBytes / 2
                                  : 0;
  PrefetchPlan plan(shape, queue);
  plan.lead_by_bytes(lead, {&p.x, &p.residual, &p.gate, &p.scale, &p.shift}, p.grid, shape);
  return plan;
}

template <class T, Form kForm, StoreFamily kFamily>
void launch_form(const NormParams& p, const RowTeam& team, const Queue& queue) {
  with_packs<max_packs(kForm, kDTypeOf<T>)>(team.packs, [&]<int kWanted> {
    // Rows of eight packs or fewer are seldom quantized, so they get a turn that is past their end.
    constexpr int kPacks = kFamily == StoreFamily::kPlain ? kWanted : std::max(kWanted, 2);
    LaunchShape shape = one_team_per_row(team, p.grid.rows);
    if (!fetches_weights(kForm, kPacks)) {
      int vectors = 0;
      p.for_each_vector([&](const Row& vector) { vectors += vector.present; });
      shape.shared_bytes = L1Warmer::shared_bytes(vectors, kPacks, shape.block);
    }
    launch(resident_norm_kernel<T, kPacks, kForm, kFamily>, shape, queue,
           {p, plan_prefetch(p, shape, queue)});
  });
}

template <StoreFamily kFamily>
void launch_resident_norm(const NormParams& p, const RowTeam& team, const Queue& queue) {
  with_dtype(p.x.first.dtype, [&]<class T> {
    switch (form_of(p)) {
      case Form::kRms: return launch_form<T, Form::kRms, kFamily>(p, team, queue);
      case Form::kAddRms: return launch_form<T, Form::kAddRms, kFamily>(p, team, queue);
      case Form::kLayer: return launch_form<T, Form::kLayer, kFamily>(p, team, queue);
      case Form::kAddLayer: return launch_form<T, Form::kAddLayer, kFamily>(p, team, queue);
      case Form::kModulated: return launch_form<T, Form::kModulated, kFamily>(p, team, queue);
    }
  });
}

void resident_norm_to_block_scaled(const NormParams& p, const RowTeam& team, const Queue& queue);
void resident_norm_to_fp8(const NormParams& p, const RowTeam& team, const Queue& queue);

}  // namespace spotweld::gpu
