// The parameters that latent_write and latent_gather pass to their back ends. In both, a row of the
// grid is a token, and that token's row of `slots` has one element.
#pragma once

#include <cstdint>

#include "core/fault.hpp"
#include "core/inverse_root.hpp"
#include "core/rows.hpp"
#include "gpu/runtime/queue.hpp"
#include "kv_cache/latent_layout.hpp"
#include "simd/isa.hpp"

namespace spotweld::dsa {

struct LatentWriteParams {
  RowGrid grid = {};
  Rows kv, rope, slots;
  Row weight;  ///< The RMSNorm's weight. If it is absent, the norm is skipped.
  float inverse_width = 0;
  float eps = 0;
  PagedCache cache;
  FaultSink faults;

  SPOTWELD_INLINE float inverse_rms(float squares) const {
    return inverse_root(squares * inverse_width, eps);
  }
};

struct LatentGatherParams {
  RowGrid grid = {};
  Rows slots, out;
  PagedCache cache;
  FaultSink faults;

  SPOTWELD_INLINE bool with_rope() const { return grid.width > cache.width; }

  /// The output for a slot outside the cache: zero for padding, and NaN for a slot past the end.
  SPOTWELD_INLINE static float fill_value(std::int64_t slot) {
    return slot < 0 ? 0 : from_bits(kNanBits);
  }

  /// Decodes one RoPE value of an entry. `scale` is the result of PagedCache::load_scale().
  template <bool kAligned>
  SPOTWELD_INLINE float rope_value(const Entry<kAligned>& entry, int index, float scale) const {
    return cache.layout == EntryLayout::kTiled
               ? decode_bf16(entry.template get<std::uint16_t>(entry.rope_offset(index)))
               : decode_e4m3(entry.template get<std::uint8_t>(entry.width + index)) * scale;
  }
};

template <simd::Isa>
void latent_write_cpu(const LatentWriteParams& p);
void latent_write_cuda(const LatentWriteParams& p, const gpu::Queue& queue);

template <simd::Isa>
void latent_gather_cpu(const LatentGatherParams& p);
void latent_gather_cuda(const LatentGatherParams& p, const gpu::Queue& queue);

}  // namespace spotweld::dsa
