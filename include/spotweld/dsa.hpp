// The latent cache: the paged FP8 KV cache of DeepSeek sparse attention (DSA).
//
// DSA is built on multi-head latent attention (MLA), which caches one low-rank vector for each
// token instead of keys and values. That vector is the token's latent, and all heads share it. This
// header writes and reads the cache, and dsa_block.hpp attends over it.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "spotweld/api.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld::dsa {

/// The number of RoPE values in an entry that has them.
inline constexpr int kRopeWidth = 64;

/// A cache with one entry for each token. For latents of D values, the size of an entry selects its
/// layout, and any other size is an error:
///
///   Bytes              D = 512   Contents
///   D                  512       D codes in E4M3.
///   D + 64             576       D codes, then 64 RoPE values as codes under the same scale.
///   D + D / 32 + 128   656       D codes, then a float32 scale for each tile of 128 codes, then 64
///                                RoPE values in bfloat16. D must be a multiple of 128.
///
/// A value is its code times its scale. In the third layout numbers are little-endian, and a tile's
/// scale is written as 2^ceil(log2(max(amax / 448, 1e-4))), where amax is the tile's largest
/// magnitude, ignoring NaN. Any stored scale can be read, whether it is a power of two or not.
///
/// These bytes are the same in every release. The first two layouts follow the description of
/// vLLM's `fp8` cache, and the third that of `fp8_ds_mla` in vLLM and FlashMLA. They have not been
/// tested against those projects' kernels.
struct LatentCache {
  /// [pages, page_size, entry bytes] or [slots, entry bytes], as kUInt8 or kFloat8E4M3, with any
  /// strides. An entry's slot is `page * page_size + offset`, and there are at most 2^31 slots.
  TensorView entries;
  /// The scale of all codes, which is not stored in the cache. It must stay 1 for the third layout.
  ///
  /// A number must be positive, and writing multiplies by its FP32 reciprocal. A tensor is one
  /// float32 on the cache's device, so it may change between replays of a CUDA graph, and writing
  /// divides by it. The two forms can round a tie differently, unless the scale is a power of two.
  std::variant<float, TensorView> scale = 1.0F;
};

/// The values that latent_write() stores for each token.
struct Latents {
  /// The latents: [..., D], as float32, float16 or bfloat16.
  TensorView kv;
  /// The RoPE values: [..., 64] in the same dtype. They are not normalized, and need a layout with
  /// room for them. If they are absent, the RoPE part of each entry is zeroed.
  std::optional<TensorView> rope = {};
};

/// Normalizes each token's latent as kv / sqrt(mean(kv^2) + eps) * weight, and quantizes it into
/// the token's slot of the cache.
///
/// The codes come straight from FP32, so some differ from those of quantize(rmsnorm(kv)). They
/// round to nearest even and saturate at ±448, and NaN stays NaN.
///
/// `weight` is [D], in the dtype of kv or float32. If it is absent, the norm is skipped. `slots` is
/// [...], as int32 or int64. A negative slot is padding, and writes nothing. A repeated slot gets
/// any mix of its tokens' bytes. A slot past the end of the cache is an error, which is deferred on
/// a GPU (see check.hpp).
SPOTWELD_API void latent_write(const Latents& latents, const std::optional<TensorView>& weight,
                               const LatentCache& cache, const TensorView& slots, float eps,
                               Stream stream = nullptr);

/// Decodes the cache's entries at `slots` into `out`. `width` is D, the width of the latents.
///
/// `slots` is [...], as int32 or int64. `out` is [..., width], or [..., width + 64] to get the RoPE
/// values too, as float32, float16 or bfloat16. A negative slot gives zeros. A slot past the end of
/// the cache is an error, which is deferred on a GPU (see check.hpp).
SPOTWELD_API void latent_gather(const LatentCache& cache, const TensorView& slots,
                                std::int64_t width, const TensorView& out, Stream stream = nullptr);

}  // namespace spotweld::dsa
