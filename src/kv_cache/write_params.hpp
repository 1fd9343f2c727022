// The parameters and back ends of write_kv_cache(), which qk_norm_rope_and_cache() uses too.
#pragma once

#include <cstdint>

#include "gpu/runtime/queue.hpp"
#include "kv_cache/kv_cache.hpp"
#include "simd/isa.hpp"

namespace spotweld {

struct KvWriteParams {
  Rows k, v;   ///< Indexed by {KV head, token in its sequence, batch item}.
  Rows slots;  ///< Indexed by {token in its sequence, batch item}. A row is one slot.
  KvPages cache;
  std::uint32_t num_slots = 0;
  std::uint32_t tokens = 0;  ///< Summed over the batch. It is 0 if there is nothing to write.
  FastDivmod sequence, kv_heads;
  std::int64_t k_width = 0, v_width = 0;
  FaultSink faults;

  /// The number of heads in k, over all its tokens.
  SPOTWELD_INLINE std::uint32_t rows() const { return tokens * kv_heads.divisor(); }

  /// Where one of those heads is in k and in v.
  SPOTWELD_INLINE RowIndex locate(std::uint32_t row) const {
    const auto [token, head] = kv_heads(row);
    const auto [batch, seq_index] = sequence(token);
    return {head, seq_index, batch};
  }

  SPOTWELD_INLINE Row slot_of(const RowIndex& index) const {
    return slots[RowIndex{index.along[1], index.along[2], 0}];
  }

  /// False for padding, and for a slot past the end of the cache.
  SPOTWELD_INLINE bool contains(std::int64_t slot) const { return slot >= 0 && slot < num_slots; }

  /// Where a head goes in the cache, which must contain the slot.
  SPOTWELD_INLINE RowIndex locate_in_cache(std::int64_t slot, std::int64_t head) const {
    const auto [page, place] = cache.page_size(static_cast<std::uint32_t>(slot));
    return {head, place, page};
  }
};

/// Validates a write of the keys `k`, which the caller has already registered with `check`. This
/// registers the cache as an output, so call it after the other inputs. On the CPU a bad slot or
/// scale throws at once.
KvWriteParams check_kv_write(Check& check, const TensorView& k, const TensorView& v,
                             const KvCache& cache, const TensorView& slots);

template <simd::Isa>
void write_kv_cache_cpu(const KvWriteParams& p);

void write_kv_cache_cuda(const KvWriteParams& p, const gpu::Queue& queue);

}  // namespace spotweld
