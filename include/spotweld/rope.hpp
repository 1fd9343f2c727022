// Rotary position embedding (RoPE): its tables, the rotation, and the rotation after a norm.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "spotweld/api.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

/// Divides every frequency by `factor`.
struct LinearScaling {
  double factor = 1;
};

/// Llama 3.1's. A pair that makes fewer than `low_freq_factor` turns in the original context has
/// its frequency divided by `factor`. One that makes more than `high_freq_factor` keeps it.
struct Llama3Scaling {
  double factor = 8;
  double original_context = 8192;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
};

/// YaRN: likewise, with a ramp that is linear in the pair's index, from `beta_slow` turns to
/// `beta_fast`. With `truncate`, the ramp's ends are rounded outward to whole pairs.
struct YarnScaling {
  double factor = 1;
  double original_context = 0;
  double beta_slow = 1;
  double beta_fast = 32;
  bool truncate = true;
  /// Multiplies both tables. By default 1 + ln(factor) / 10, or 1 if that is less.
  std::optional<double> attention_factor = {};
};

using RopeScaling = std::variant<LinearScaling, Llama3Scaling, YarnScaling>;

/// Fills float32 `cos` and `sin`, both [S, R / 2]. Pair i at position s has the angle
/// s * base^(-2 i / R), before scaling. All of it is computed in FP64.
SPOTWELD_API void precompute_rope_embeddings(double base, const RopeScaling& scaling,
                                             const TensorView& cos, const TensorView& sin,
                                             Stream stream = nullptr);

/// Queries and keys: [B, S, heads, D] or [T, heads, D], as float32, float16 or bfloat16. They may
/// differ only in their head counts and strides.
struct QueriesAndKeys {
  TensorView q;
  TensorView k;
};

/// Turns each pair (a, b) of a head's first R columns into (a cos - b sin, b cos + a sin).
struct Rotation {
  /// [rows, R / 2] or [B, rows, R / 2], as float32 or the dtype of q. B may be 1, and R <= D.
  TensorView cos;
  TensorView sin;
  /// The table row of each token: int32 or int64, [S], [1, S] or [B, S]. By default, token s has
  /// row s. One outside the table throws: on a GPU, from check() or a later call.
  std::optional<TensorView> position_ids = {};
  /// Pair i is columns (2 i, 2 i + 1) and not (i, i + R / 2).
  bool interleaved = false;
};

/// Rotates q and k in one launch. Each output is like its input, and may be that input.
SPOTWELD_API void apply_rotary_pos_emb(const QueriesAndKeys& in, const Rotation& rotation,
                                       const QueriesAndKeys& out, Stream stream = nullptr);

/// RMSNorm of q and k, as in norm.hpp. Weights of [D] normalize each head by itself, and weights of
/// [heads * D] all of a token's heads together. They are float32 or of the dtype of q.
struct QkNorm {
  TensorView q_weight;
  TensorView k_weight;
  float eps = 1e-6F;
  float weight_offset = 0;
};

/// Normalizes and then rotates, in one launch and with one rounding.
SPOTWELD_API void qk_norm_rope(const QueriesAndKeys& in, const QkNorm& norm,
                               const Rotation& rotation, const QueriesAndKeys& out,
                               Stream stream = nullptr);

}  // namespace spotweld
