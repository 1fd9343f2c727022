// Normalization over the last dimension, fused with the steps around it.
#pragma once

#include <optional>

#include "spotweld/api.hpp"
#include "spotweld/quant.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

/// out = x / sqrt(mean(x^2) + eps) * (weight + weight_offset). An offset of 1 gives Gemma's form.
///
/// `x` is [..., H], as float32, float16 or bfloat16. `weight` is [H], in that dtype or float32. A
/// plain `out` has the shape and dtype of x, and may be x. `eps` must be finite and not negative.
SPOTWELD_API void rmsnorm(const TensorView& x, const TensorView& weight, float eps,
                          float weight_offset, const Output& out, Stream stream = nullptr);

/// out = (x - mean(x)) / sqrt(var(x) + eps) * weight + bias, with arguments as for rmsnorm.
SPOTWELD_API void layernorm(const TensorView& x, const TensorView& weight,
                            const std::optional<TensorView>& bias, float eps, const Output& out,
                            Stream stream = nullptr);

/// Writes x + residual to `residual_out`, and the rmsnorm of that sum, before it is rounded, to
/// `out`. Each plain output may be x or the residual itself.
SPOTWELD_API void add_rmsnorm(const TensorView& x, const TensorView& residual,
                              const TensorView& weight, float eps, float weight_offset,
                              const TensorView& residual_out, const Output& out,
                              Stream stream = nullptr);

/// The same for layernorm.
SPOTWELD_API void add_layernorm(const TensorView& x, const TensorView& residual,
                                const TensorView& weight, const std::optional<TensorView>& bias,
                                float eps, const TensorView& residual_out, const Output& out,
                                Stream stream = nullptr);

/// r = residual + x * (gate + gate_bias) * input_scale, in FP32. Absent terms drop out.
struct ResidualSum {
  /// [..., H], as float32, float16 or bfloat16.
  TensorView x;
  /// The shape and dtype of x.
  std::optional<TensorView> residual = {};
  /// Broadcasts against x in all but the last dimension. The dtype of x, or float32. Beside
  /// [B, S, H], [B, H] is refused as ambiguous even if B equals S: pass [B, 1, H] or [1, S, H].
  std::optional<TensorView> gate = {};
  /// [H] after any leading ones. The dtype of x, or float32. Needs `gate`.
  std::optional<TensorView> gate_bias = {};
  /// One float32 on the device of x.
  std::optional<TensorView> input_scale = {};
};

/// y = (n * weight + bias) * (1 + scale + scale_bias) + shift + shift_bias, for a normalized row n.
/// `scale` and `shift` take the forms of ResidualSum::gate, and the rest those of its gate_bias.
struct Modulation {
  std::optional<TensorView> weight = {};
  std::optional<TensorView> bias = {};
  std::optional<TensorView> scale = {};
  std::optional<TensorView> scale_bias = {};
  std::optional<TensorView> shift = {};
  std::optional<TensorView> shift_bias = {};
};

/// Writes r to `residual_out`, if given, and the modulated LayerNorm of r to `out`.
///
/// The statistics come from r before it is rounded, and each output is rounded once. Plain outputs
/// have the shape and dtype of x, and each may be x or the residual itself. No other overlap with
/// an output is allowed. `eps` must be finite and not negative.
SPOTWELD_API void modulated_layernorm(const ResidualSum& sum, const Modulation& modulation,
                                      float eps, const std::optional<TensorView>& residual_out,
                                      const Output& out, Stream stream = nullptr);

/// Writes r to `out`, with the bits of modulated_layernorm's `residual_out`.
SPOTWELD_API void gated_residual(const ResidualSum& sum, const TensorView& out,
                                 Stream stream = nullptr);

}  // namespace spotweld
