#pragma once

#include "gpu/weight_prefetch.hpp"
#include "kv_cache/latent_layout.hpp"
#include "spotweld/dsa_block.hpp"

namespace spotweld::dsa {

/// check_cache(), for one that sparse_attention can read.
PagedCache check_attended_cache(Check& check, const LatentCache& cache, std::int64_t width,
                                Check::Access access);

/// As the public one, which looks ahead at nothing.
void sparse_attention(const TensorView& q, const LatentCache& cache, const TensorView& indices,
                      const Tokens& tokens, float scale, const TensorView& out,
                      const TensorView& scratch, const gpu::WeightPrefetch& ahead, Stream stream);

}  // namespace spotweld::dsa
