// RMSNorm and LayerNorm over the last dimension, fused with the steps around them.
//
// In every function, `x` is [..., H] as float32, float16 or bfloat16, and `eps` must be finite and
// not negative. Weights and biases are [H], in the dtype of x or float32. An Output is either a
// plain tensor, with the shape and dtype of x, or a quantized one (see quant.hpp).
//
// The variance stays accurate when the mean is far larger than the spread. A row overflows FP32 and
// becomes NaN if its standard deviation, or for RMSNorm its root mean square, exceeds 1.8e19 /
// sqrt(H).
#pragma once

#include <optional>

#include "spotweld/api.hpp"
#include "spotweld/quant.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

/// Computes out = x / sqrt(mean(x^2) + eps) * (weight + weight_offset).
///
/// A `weight_offset` of 1 gives Gemma's norm. A plain `out` may be x.
SPOTWELD_API void rmsnorm(const TensorView& x, const TensorView& weight, float eps,
                          float weight_offset, const Output& out, Stream stream = nullptr);

/// Computes out = (x - mean(x)) / sqrt(var(x) + eps) * weight + bias. A plain `out` may be x.
SPOTWELD_API void layernorm(const TensorView& x, const TensorView& weight,
                            const std::optional<TensorView>& bias, float eps, const Output& out,
                            Stream stream = nullptr);

/// Writes x + residual to `residual_out`, and the rmsnorm() of that sum to `out`. The norm sees the
/// sum before it is rounded.
///
/// `residual` and `residual_out` have the shape and dtype of x. Each plain output may be x or the
/// residual.
SPOTWELD_API void add_rmsnorm(const TensorView& x, const TensorView& residual,
                              const TensorView& weight, float eps, float weight_offset,
                              const TensorView& residual_out, const Output& out,
                              Stream stream = nullptr);

/// Writes x + residual to `residual_out`, and the layernorm() of that sum to `out`, under the rules
/// of add_rmsnorm().
SPOTWELD_API void add_layernorm(const TensorView& x, const TensorView& residual,
                                const TensorView& weight, const std::optional<TensorView>& bias,
                                float eps, const TensorView& residual_out, const Output& out,
                                Stream stream = nullptr);

/// The terms of r = residual + x * (gate + gate_bias) * input_scale, which is computed in FP32.
/// Absent terms are left out.
struct ResidualSum {
  /// [..., H], as float32, float16 or bfloat16.
  TensorView x;
  /// Has the shape and dtype of x.
  std::optional<TensorView> residual = {};
  /// Broadcasts against x in all but the last dimension, and has the dtype of x or float32. For an
  /// x of [B, S, H], pass [B, 1, H] for a gate per batch item, or [1, S, H] for one per token.
  /// [B, H] is refused as ambiguous, even if B equals S.
  std::optional<TensorView> gate = {};
  /// [H], with any leading dimensions of size 1, in the dtype of x or float32. It requires `gate`.
  std::optional<TensorView> gate_bias = {};
  /// One float32 on the device of x.
  std::optional<TensorView> input_scale = {};
};

/// The terms of y = (n * weight + bias) * (1 + scale + scale_bias) + shift + shift_bias, where n is
/// a normalized row. Absent terms are left out.
///
/// `scale` and `shift` take the shapes and dtypes of ResidualSum::gate, and the others those of
/// ResidualSum::gate_bias. `scale_bias` requires `scale`, and `shift_bias` requires `shift`.
///
/// Beside a 16-bit x, a float32 gate, scale or shift takes a slower GPU kernel. To add a float32
/// table to a 16-bit term, pass the table as that term's bias.
struct Modulation {
  std::optional<TensorView> weight = {};
  std::optional<TensorView> bias = {};
  std::optional<TensorView> scale = {};
  std::optional<TensorView> scale_bias = {};
  std::optional<TensorView> shift = {};
  std::optional<TensorView> shift_bias = {};
};

/// The norm of a diffusion transformer's block. Writes r (see ResidualSum) to `residual_out`, if
/// that is given, and the modulated LayerNorm of r (see Modulation) to `out`.
///
/// The statistics come from r before it is rounded, and each output is rounded once. Plain outputs
/// have the shape and dtype of x, and each may be x or the residual.
SPOTWELD_API void modulated_layernorm(const ResidualSum& sum, const Modulation& modulation,
                                      float eps, const std::optional<TensorView>& residual_out,
                                      const Output& out, Stream stream = nullptr);

/// Writes r (see ResidualSum) to `out`, with no norm. `out` follows the rules of
/// modulated_layernorm()'s `residual_out`, and gets the same bits.
SPOTWELD_API void gated_residual(const ResidualSum& sum, const TensorView& out,
                                 Stream stream = nullptr);

}  // namespace spotweld
