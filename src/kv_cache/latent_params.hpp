// What the latent cache's entry points hand to their back ends.
#pragma once

#include <cstdint>

#include "core/fault.hpp"
#include "core/inverse_root.hpp"
#include "core/rows.hpp"
#include "gpu/runtime/queue.hpp"
#include "kv_cache/latent_layout.hpp"
#include "simd/isa.hpp"

namespace spotweld::dsa {

/// A row of the grid is a token, and a row of `slots` its one slot.
struct WriteParams {
  RowGrid grid = {};
  Rows kv, rope, slots;
  Row weight;  ///< Without it there is no norm.
  float inverse_width = 0;
  float eps = 0;
  PagedCache cache;
  FaultSink faults;

  SPOTWELD_INLINE float inverse_rms(float squares) const {
    return inverse_root(squares * inverse_width, eps);
  }
};

struct GatherParams {
  RowGrid grid = {};
  Rows slots, out;
  PagedCache cache;
  FaultSink faults;

  SPOTWELD_INLINE bool with_rope() const { return grid.width > cache.width; }

  /// What a slot outside the cache reads as.
  SPOTWELD_INLINE static float filler(std::int64_t slot) {
    return slot < 0 ? 0 : from_bits(kNanBits);
  }

  /// One of an entry's RoPE values, given the cache's scale.
  template <bool kAligned>
  SPOTWELD_INLINE float rope_value(const Entry<kAligned>& entry, int index, float scale) const {
    return cache.layout == EntryLayout::kTiled
               ? decode_bf16(entry.template get<std::uint16_t>(entry.rope_at(index)))
               : decode_e4m3(entry.template get<std::uint8_t>(entry.width + index)) * scale;
  }
};

template <simd::Isa>
void latent_write_cpu(const WriteParams& p);
void latent_write_cuda(const WriteParams& p, const gpu::Queue& queue);

template <simd::Isa>
void latent_gather_cpu(const GatherParams& p);
void latent_gather_cuda(const GatherParams& p, const gpu::Queue& queue);

}  // namespace spotweld::dsa
