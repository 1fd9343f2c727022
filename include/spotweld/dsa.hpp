// The paged FP8 cache of sparse latent attention (DSA). docs/dsa.md gives the byte layouts.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "spotweld/api.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld::dsa {

/// The RoPE values in an entry that has them.
inline constexpr int kRopeWidth = 64;

/// An entry for each token. With latents D wide, its size in bytes says what it holds:
///
///   D                 512   D codes, in E4M3.
///   D + 64            576   The same, then 64 RoPE values as codes under the same scale.
///   D + D / 32 + 128  656   D codes, a float32 scale for each tile of 128, then 64 RoPE values in
///                           bfloat16. D is a multiple of 128.
///
/// A value is its code times its scale. A tile's is 2^ceil(log2(max(amax / 448, 1e-4))).
struct LatentCache {
  /// [pages, page_size, entry bytes] or [slots, entry bytes], as kUInt8 or kFloat8E4M3, with any
  /// strides. Slot s is entry s % page_size of page s / page_size. There are at most 2^31 slots.
  TensorView entries;
  /// The scale of all codes, which must be left at 1 if the entries have their own. Writing
  /// multiplies by a number's FP32 reciprocal, or divides by one float32 on the cache's device.
  std::variant<float, TensorView> scale = 1.0F;
};

/// What latent_write stores for each token.
struct Latents {
  /// [..., D], as float32, float16 or bfloat16.
  TensorView kv;
  /// [..., 64] in the same dtype, and not normalized. Without it, an entry's RoPE part is zeroed.
  std::optional<TensorView> rope = {};
};

/// Quantizes kv / sqrt(mean(kv^2) + eps) * weight straight from FP32, into each token's slot. Codes
/// round to nearest even and saturate at ±448, and NaN stays NaN.
///
/// `weight` is [D], in the dtype of kv or float32. Without it, kv is taken as already normalized.
/// `slots` is [...], as int32 or int64. A negative slot writes nothing, and a repeated one gets any
/// mix of its tokens' bytes. One past the cache throws: on a GPU, from check() or a later call.
SPOTWELD_API void latent_write(const Latents& latents, const std::optional<TensorView>& weight,
                               const LatentCache& cache, const TensorView& slots, float eps,
                               Stream stream = nullptr);

/// Decodes the entries at `slots`, whose latents are `width` wide.
///
/// `out` is [..., width], or [..., width + 64] to have the RoPE values too, as float32, float16 or
/// bfloat16. A negative slot gives zeros. One past the cache throws, as in latent_write().
SPOTWELD_API void latent_gather(const LatentCache& cache, const TensorView& slots,
                                std::int64_t width, const TensorView& out, Stream stream = nullptr);

}  // namespace spotweld::dsa
