// The parts of sparse_attention's entry point that the DSA layer uses.
#pragma once

#include "gpu/weight_prefetch.hpp"
#include "kv_cache/latent_layout.hpp"
#include "spotweld/dsa_block.hpp"

namespace spotweld::dsa {

/// Runs check_cache(), and also requires what sparse_attention needs: pages, and a latent of at
/// most kMaxLatentWidth.
PagedCache check_attended_cache(Check& check, const LatentCache& cache, std::int64_t width,
                                Check::Access access);

/// Runs the public sparse_attention, while idle SMs prefetch a later matmul's weight into L2.
void sparse_attention(const TensorView& q, const LatentCache& cache, const TensorView& indices,
                      const Tokens& tokens, float scale, const TensorView& out,
                      const TensorView& scratch, const gpu::WeightPrefetch& weight_prefetch,
                      Stream stream);

}  // namespace spotweld::dsa
