// The parts that the kernel of write_kv_cache shares with the RoPE kernel that also writes a cache.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kv_cache/fetched_index.cuh"
#include "kv_cache/write_params.hpp"
#include "quant/cuda/codes.cuh"

namespace spotweld::gpu {

/// True if each pack of k and v is one aligned load, and one aligned store in the cache.
template <class T>
bool writes_aligned_packs(const KvWriteParams& p) {
  const auto aligned = [](const Rows& in, const Rows& cache, std::int64_t width) {
    return width % kPackSize<T> == 0 && in.aligned_to(kPackBytes) &&
           cache.aligned_to(kPackSize<T> * size_of(cache.first.dtype));
  };
  return aligned(p.k, p.cache.k, p.k_width) && aligned(p.v, p.cache.v, p.v_width);
}

/// Stores a pack in one head of a cache. Only an E4M3 cache uses the scale.
template <class T, template <class> class Where>
__device__ __forceinline__ void store_in_cache(const Row& head, const Where<T>& where,
                                               const Pack<T>& pack, float scale) {
  if (head.dtype != DType::kFloat8E4M3) return store_pack(head, where, pack);
  const Values<T> scaled = divide(pack.widen(), Divisor::of(scale), false);
  const auto codes = PackCodes<T>::encode(scaled, encode_e4m3_pair);
  if (where.inside) PackCodes<T>::store(head, where, codes);
}

/// The number of extra CTAs that a launch needs for report_bad_slot_or_scale().
inline unsigned reporting_ctas(const KvWriteParams& p, dim3 block) {
  return ceil_div(std::max(p.tokens, p.kv_heads.divisor()), block.x * block.y);
}

/// Thread `index` of the extra CTAs tests the slot of that token and the scales of that head.
__device__ __forceinline__ void report_bad_slot_or_scale(const KvWriteParams& p,
                                                         std::uint32_t index) {
  const bool has_head = index < p.kv_heads.divisor();
  const float k_scale = has_head ? p.cache.k_scale[index] : 1;
  const float v_scale = has_head ? p.cache.v_scale[index] : 1;
  if (index < p.tokens) {
    const std::int64_t slot = p.slot_of(p.locate(index * p.kv_heads.divisor())).index_at(0);
    p.faults.report(Fault::of_index(Fault::kSlot, slot, p.num_slots));
  }
  p.faults.report(HeadScales::fault_of(k_scale, index));
  p.faults.report(HeadScales::fault_of(v_scale, index));
}

}  // namespace spotweld::gpu
