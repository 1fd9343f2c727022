// The forms that the resident norm kernel is compiled in, and what each can afford.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "gpu/rows/packs.cuh"
#include "norm/norm_params.hpp"
#include "quant/cuda/store.cuh"

namespace spotweld::gpu {

/// A plain norm moves too few bytes to hide the registers and branches of the other terms: in the
/// modulated kernel it runs at 80% of the copy rate.
enum class Form : std::uint8_t {
  kRms,
  kAddRms,
  kLayer,
  kAddLayer,
  kModulated,  ///< A LayerNorm with any terms at all, as run-time branches.
};

constexpr bool is_rms(Form form) { return form == Form::kRms || form == Form::kAddRms; }
constexpr bool adds(Form form) { return form == Form::kAddRms || form == Form::kAddLayer; }

inline Form form_of(const NormParams& p) {
  if (p.statistic == Statistic::kRootMeanSquare) return p.residual ? Form::kAddRms : Form::kRms;
  const bool modulated = p.gate || p.scale || p.shift || p.input_scale || !p.weight ||
                         p.residual.first.present != p.residual_out.first.present;
  return modulated ? Form::kModulated : p.residual ? Form::kAddLayer : Form::kLayer;
}

/// `p`, with what its form implies spelled out as constants, for the compiler to fold.
template <class T, Form kForm>
__device__ __forceinline__ NormParams specialized(NormParams p) {
  for (Rows* rows : {&p.x, &p.residual, &p.gate, &p.scale, &p.shift}) {
    rows->first = holding<T>(rows->first);
  }
  p.x.first.present = true;
  p.statistic = is_rms(kForm) ? Statistic::kRootMeanSquare : Statistic::kMeanAndVariance;
  if constexpr (is_rms(kForm)) {
    p.bias = {};
  } else {
    p.weight_offset = NormParams::kNoOffset;
  }
  if constexpr (kForm != Form::kModulated) {
    p.gate = p.scale = p.shift = {};
    p.gate_bias = p.scale_bias = p.shift_bias = {};
    p.input_scale = nullptr;
    p.weight.present = p.out.data.first.present = true;
    p.residual.first.present = p.residual_out.first.present = adds(kForm);
  }
  return p;
}

/// The most packs that a thread holds. Only a plain norm has room for 32 floats' worth.
constexpr int max_packs(Form form, DType dtype) {
  return dtype == DType::kFloat32 && form != Form::kModulated ? 8 : 4;
}

/// Whether a thread has the registers to load the weight and bias along with the row. That saves a
/// small batch a tenth of its time.
constexpr bool fetches_weights(Form form, int packs) {
  return form != Form::kModulated && packs <= 2;
}

/// The fewest registers that need no spills, which cost 10%.
template <class T, int kPacks, Form kForm, StoreFamily kFamily>
constexpr int register_limit() {
  constexpr bool kBlockScaled = kFamily == StoreFamily::kBlockScaled;
  constexpr bool kFp8 = kFamily == StoreFamily::kFp8;
  if (kForm == Form::kModulated) {
    if (kPacks != 2) return kPacks == 1 ? 56 : 128;
    return kBlockScaled || std::is_same_v<T, __half> ? 80 : kFp8 ? 72 : 64;
  }
  const int values = kPacks * kPackSize<T>;
  const int fetched = (adds(kForm) ? 8 : 4) * kPacks;
  const int weights = (is_rms(kForm) ? 1 : 2) * values;
  const int data = fetches_weights(kForm, kPacks)
                       ? fetched + weights
                       : std::max(values + (adds(kForm) ? 8 : 0), fetched);
  const int others =
      kBlockScaled ? 48 : (kPacks == 8 ? 32 : 24) + (kFp8 ? 4 * std::max(kPacks, 2) : 0);
  return std::min(std::max(round_up(data, 8), 24) + others, RowTeam::kMaxRegisters);
}

/// The most threads that a block of the form has registers for.
constexpr int max_threads(Form form) {
  return form == Form::kModulated ? 512 : RowTeam::kMaxThreads;
}

}  // namespace spotweld::gpu
