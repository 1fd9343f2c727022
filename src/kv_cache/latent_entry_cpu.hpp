// Decoding of latent cache entries on the CPU, shared by latent_gather and sparse_attention.
#pragma once

#include "kv_cache/latent_layout.hpp"
#include "quant/cpu/codes_cpu.hpp"

namespace spotweld::dsa {

/// Decodes one chunk of an entry's codes. `scale` is the cache's, which a kTiled entry overrides
/// with its own.
SPOTWELD_INLINE simd::Floats load_latent(const PagedCache& cache, const Entry<false>& entry,
                                         simd::Columns columns, float scale) {
  if (cache.layout == EntryLayout::kTiled) {
    scale = from_bits(entry.get<std::uint32_t>(entry.scale_offset(columns.first)));
  }
  float values[simd::kLanes];
  simd::load_codes<DType::kFloat8E4M3>(entry.bytes, columns, scale, values);
  return __builtin_bit_cast(simd::Floats, values);
}

}  // namespace spotweld::dsa
