// The compile-time variants of the kernel in norm_registers.cuh, and the register budget of each.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "gpu/rows/packs.cuh"
#include "norm/norm_params.hpp"
#include "quant/cuda/store.cuh"

namespace spotweld::gpu {

/// Which operands a kernel is compiled for. Most kernels test for optional operands at run time,
/// but a plain norm moves too few bytes to hide those branches and their registers. In the
/// kModulated kernel it would run at 80% of copy bandwidth.
enum class NormVariant : std::uint8_t {
  kRmsNorm,
  kAddRmsNorm,
  kLayerNorm,
  kAddLayerNorm,
  kModulated,      ///< LayerNorm with any combination of operands, tested at run time.
  kFp32Modulated,  ///< The same for 16-bit rows whose gate, scale or shift is FP32.
};

constexpr bool is_rms(NormVariant variant) {
  return variant == NormVariant::kRmsNorm || variant == NormVariant::kAddRmsNorm;
}
constexpr bool is_modulated(NormVariant variant) {
  return variant == NormVariant::kModulated || variant == NormVariant::kFp32Modulated;
}
constexpr bool adds_residual(NormVariant variant) {
  return variant == NormVariant::kAddRmsNorm || variant == NormVariant::kAddLayerNorm;
}

inline NormVariant variant_of(const NormParams& p) {
  if (p.statistic == Statistic::kRootMeanSquare) {
    return p.residual ? NormVariant::kAddRmsNorm : NormVariant::kRmsNorm;
  }
  for (const Rows* rows : {&p.gate, &p.scale, &p.shift}) {
    if (*rows && rows->first.dtype != p.x.first.dtype) return NormVariant::kFp32Modulated;
  }
  const bool modulated = p.gate || p.scale || p.shift || p.input_scale || !p.weight ||
                         p.residual.first.present != p.residual_out.first.present;
  return modulated    ? NormVariant::kModulated
         : p.residual ? NormVariant::kAddLayerNorm
                      : NormVariant::kLayerNorm;
}

/// A copy of `p` in which everything that the variant implies is a constant, so that the compiler
/// removes the branches on it.
template <class T, NormVariant kVariant>
__device__ __forceinline__ NormParams specialized(NormParams p) {
  for (Rows* rows : {&p.x, &p.residual}) rows->first = assume_dtype<T>(rows->first);
  if constexpr (kVariant != NormVariant::kFp32Modulated) {
    for (Rows* rows : {&p.gate, &p.scale, &p.shift}) rows->first = assume_dtype<T>(rows->first);
  }
  p.x.first.present = true;
  p.statistic = is_rms(kVariant) ? Statistic::kRootMeanSquare : Statistic::kMeanAndVariance;
  if constexpr (is_rms(kVariant)) {
    p.bias = {};
  } else {
    p.weight_offset = NormParams::kNoOffset;
  }
  if constexpr (!is_modulated(kVariant)) {
    p.gate = p.scale = p.shift = {};
    p.gate_bias = p.scale_bias = p.shift_bias = {};
    p.input_scale = nullptr;
    p.weight.present = p.out.data.first.present = true;
    p.residual.first.present = p.residual_out.first.present = adds_residual(kVariant);
  }
  return p;
}

/// The most packs that a thread can hold. That is 32 values, except for modulated float32 rows,
/// which have registers for only 16. FP32 modulation is compiled only for the widths of DiTs.
constexpr int max_packs(NormVariant variant, DType dtype) {
  if (variant == NormVariant::kFp32Modulated) return 2;
  return dtype == DType::kFloat32 && !is_modulated(variant) ? 8 : 4;
}

/// True if a thread has the registers to load the weight and bias together with the row, which
/// saves a tenth of a small batch's time.
constexpr bool loads_weights_early(NormVariant variant, int packs) {
  return !is_modulated(variant) && packs <= 2;
}

/// The kernel's __maxnreg__: the fewest registers at which it does not spill. Fewer registers raise
/// occupancy, but spills cost 10%.
template <class T, int kPacks, NormVariant kVariant, StoreKind kStore>
constexpr int register_limit() {
  constexpr bool kBlockScaled = kStore == StoreKind::kBlockScaled;
  constexpr bool kFp8 = kStore == StoreKind::kFp8;
  if (is_modulated(kVariant)) {
    if (kPacks != 2) return kPacks == 1 ? 56 : 128;
    return kBlockScaled || std::is_same_v<T, __half> ? 80 : kFp8 ? 72 : 64;
  }
  const int values = kPacks * kPackSize<T>;
  const int fetched = (adds_residual(kVariant) ? 8 : 4) * kPacks;
  const int weights = (is_rms(kVariant) ? 1 : 2) * values;
  const int data = loads_weights_early(kVariant, kPacks)
                       ? fetched + weights
                       : std::max(values + (adds_residual(kVariant) ? 8 : 0), fetched);
  const int others =
      kBlockScaled ? 48 : (kPacks == 8 ? 32 : 24) + (kFp8 ? 4 * std::max(kPacks, 2) : 0);
  return std::min(std::max(round_up(data, 8), 24) + others, RowTeam::kMaxRegisters);
}

/// The largest CTA that the variant's register count allows.
constexpr int max_threads(NormVariant variant) {
  return is_modulated(variant) ? 512 : RowTeam::kMaxThreads;
}

}  // namespace spotweld::gpu
