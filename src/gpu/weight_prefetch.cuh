// Prefetch CTAs: extra CTAs that do nothing but bring a later matmul's weight into L2.
//
// With few tokens, a kernel that runs between two matmuls has few CTAs and leaves memory idle. On
// Hopper such a kernel adds prefetch CTAs to the end of its grid. They pace themselves a little
// below the memory bandwidth.
#pragma once

#include <algorithm>

#include "gpu/ptx.cuh"
#include "gpu/runtime/queue.hpp"
#include "gpu/weight_prefetch.hpp"

namespace spotweld::gpu {

/// Fewer CTAs than the minimum could not issue prefetches at the target rate.
inline constexpr std::int64_t kMinPrefetchCtas = 32, kMaxPrefetchCtas = 64;

/// Returns the grid size for a kernel with `ctas` working CTAs. Prefetch CTAs are added only if
/// there are idle SMs for them.
inline unsigned with_prefetch_ctas(unsigned ctas, const WeightPrefetch& weight,
                                   const Queue& queue) {
  const std::int64_t idle = std::int64_t{queue.sm_count()} - ctas;
  const bool worthwhile = queue.has_wgmma() && weight.chunks > 0 && idle >= kMinPrefetchCtas;
  return ctas + (worthwhile ? std::min(idle, kMaxPrefetchCtas) : 0);
}

/// The whole body of a prefetch CTA, which is any CTA from `first_prefetch_cta` on. Call it after
/// pdl_wait().
__device__ __forceinline__ void prefetch_weight(const WeightPrefetch& weight,
                                                unsigned first_prefetch_cta) {
  if (threadIdx.x != 0) return;
  const unsigned prefetch_ctas = gridDim.x - first_prefetch_cta;
  const auto start = static_cast<unsigned>(clock());
#pragma unroll 1
  for (unsigned chunk = blockIdx.x - first_prefetch_cta; chunk < weight.chunks;
       chunk += prefetch_ctas) {
    const unsigned offset = chunk * WeightPrefetch::kChunkBytes;
    while (std::uint64_t{static_cast<unsigned>(clock()) - start} * weight.bytes_per_cycle <
           offset) {
    }
    prefetch_l2(weight.data + offset, WeightPrefetch::kChunkBytes);
  }
}

}  // namespace spotweld::gpu
