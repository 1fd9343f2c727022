// The DSA layer's prepare kernel, which does two small things for each token in one launch. It
// applies RMSNorm to the query latent, from FP32 to the layer's dtype, and it looks up the token's
// cache slot for latent_write.
#pragma once

#include <cstdint>

#include "core/elements.hpp"
#include "core/inverse_root.hpp"
#include "gpu/runtime/queue.hpp"
#include "gpu/weight_prefetch.hpp"
#include "kv_cache/page_table.hpp"
#include "simd/isa.hpp"

namespace spotweld::dsa {

struct PrepareParams {
  PageTable page_table;
  Matrix x, out;
  Row weight;
  std::int64_t* slots = nullptr;
  std::int64_t width = 0;
  FastDivmod page_size;
  float eps = 0;
  gpu::WeightPrefetch weight_prefetch;

  /// Returns -1, which latent_write skips, for padding and for a token that is out of range. The
  /// layer's other kernels report the latter.
  SPOTWELD_INLINE std::int64_t slot_of(std::int64_t t) const {
    const Token token = page_table.token(t);
    if (token.length == 0) return -1;
    const auto [logical_page, offset] = page_size(token.length - 1);
    const std::int64_t page = token.page_ids.index_at(logical_page);
    return page < 0 || page >= page_table.num_pages ? -1 : page * page_size.divisor() + offset;
  }

  SPOTWELD_INLINE float inverse_rms(float squares) const {
    return inverse_root(squares / static_cast<float>(width), eps);
  }
};

template <simd::Isa>
void prepare_cpu(const PrepareParams& p);
void prepare_cuda(const PrepareParams& p, const gpu::Queue& queue);

}  // namespace spotweld::dsa
