// Rotary position embedding (RoPE): its tables, the rotation, and the rotation fused with a norm.
//
// RoPE rotates pairs of a head's columns by angles that grow with the token's position. Below, D is
// the head dim, and R is the number of columns that are rotated, which may be less than D.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "spotweld/api.hpp"
#include "spotweld/kv_cache.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

/// Divides every frequency by `factor`. The default gives unscaled RoPE.
struct LinearScaling {
  double factor = 1;
};

/// The frequency scaling of Llama 3.1. A pair that makes fewer than `low_freq_factor` full
/// rotations over the original context has its frequency divided by `factor`. A pair that makes
/// more than `high_freq_factor` keeps its frequency, and those in between are interpolated.
struct Llama3Scaling {
  double factor = 8;
  double original_context = 8192;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
};

/// The frequency scaling of YaRN. A pair that makes fewer than `beta_slow` full rotations over the
/// original context has its frequency divided by `factor`. A pair that makes more than `beta_fast`
/// keeps its frequency. In between is a ramp that is linear in the pair's index, and `truncate`
/// rounds its ends outward to whole pairs. `original_context` must be set.
struct YarnScaling {
  double factor = 1;
  double original_context = 0;
  double beta_slow = 1;
  double beta_fast = 32;
  bool truncate = true;
  /// Multiplies both tables. The default is max(1 + ln(factor) / 10, 1).
  std::optional<double> attention_factor = {};
};

using RopeScaling = std::variant<LinearScaling, Llama3Scaling, YarnScaling>;

/// Fills the tables `cos` and `sin`, which are both float32 [S, R / 2]. Before scaling, pair i at
/// position s has the angle s * base^(-2 i / R). The tables are computed in FP64.
SPOTWELD_API void precompute_rope_embeddings(double base, const RopeScaling& scaling,
                                             const TensorView& cos, const TensorView& sin,
                                             Stream stream = nullptr);

/// Queries and keys, both [B, S, heads, D] or both [T, heads, D], as float32, float16 or bfloat16.
/// The two may differ only in their head counts and strides.
struct QueriesAndKeys {
  TensorView q;
  TensorView k;
};

/// A rotation that maps each pair (a, b) in a head's first R columns to
/// `(a cos - b sin, b cos + a sin)`. The other columns are not rotated.
struct Rotation {
  /// Both tables have one shape, which is [rows, R / 2], [1, rows, R / 2] or [B, rows, R / 2], and
  /// one dtype, which is float32 or that of q.
  TensorView cos;
  TensorView sin;
  /// Each token's row of the tables, as int32 or int64 of shape [S], [1, S] or [B, S]. By default,
  /// token s uses row s. A row outside the tables, a negative one included, is an error, which is
  /// deferred on a GPU (see check.hpp).
  std::optional<TensorView> position_ids = {};
  /// If true, pair i is columns (2 i, 2 i + 1), as in GPT-J. If false, it is columns
  /// `(i, i + R / 2)`, as in Llama.
  bool interleaved = false;
};

/// Rotates q and k in one launch. Each output has the shape and dtype of its own input, and may be
/// that input.
SPOTWELD_API void apply_rotary_pos_emb(const QueriesAndKeys& in, const Rotation& rotation,
                                       const QueriesAndKeys& out, Stream stream = nullptr);

/// An RMSNorm of q and of k, with the formula of rmsnorm() in norm.hpp. Weights of [D] normalize
/// each head separately, and weights of [heads * D] normalize all of a token's heads together. The
/// weights are float32 or have the dtype of q.
struct QkNorm {
  TensorView q_weight;
  TensorView k_weight;
  float eps = 1e-6F;
  float weight_offset = 0;
};

/// Normalizes q and k and then rotates them, in one launch and with one rounding. Each output has
/// the shape and dtype of its own input, and may be that input.
SPOTWELD_API void qk_norm_rope(const QueriesAndKeys& in, const QkNorm& norm,
                               const Rotation& rotation, const QueriesAndKeys& out,
                               Stream stream = nullptr);

/// Gives the bytes of qk_norm_rope(), or of apply_rotary_pos_emb() if there is no norm, followed by
/// write_kv_cache() of `out.k` and `v`.
///
/// On a GPU this is one launch if v is as wide as k, all heads are contiguous and 16-byte aligned,
/// and D and R / 2 are multiples of 8. Otherwise it may be two.
SPOTWELD_API void qk_norm_rope_and_cache(const QueriesAndKeys& in, const TensorView& v,
                                         const std::optional<QkNorm>& norm,
                                         const Rotation& rotation, const QueriesAndKeys& out,
                                         const KvCache& cache, const TensorView& slots,
                                         Stream stream = nullptr);

}  // namespace spotweld
