// A layer's own small step: the RMSNorm of each token's query latent, from FP32 to the layer's
// dtype, and the token's slot for latent_write.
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
  Paging tokens;
  Matrix x, out;
  Row weight;
  std::int64_t* slots = nullptr;
  std::int64_t width = 0;
  FastDivmod page_size;
  float eps = 0;
  gpu::WeightPrefetch ahead;

  /// Negative for a token that is not to be written.
  SPOTWELD_INLINE std::int64_t slot_of(std::int64_t t) const {
    const Token token = tokens[t];
    if (token.length == 0) return -1;
    const auto [column, place] = page_size(token.length - 1);
    const std::int64_t page = token.pages.index_at(column);
    return page < 0 || page >= tokens.pages ? -1 : page * page_size.divisor() + place;
  }

  SPOTWELD_INLINE float inverse_rms(float squares) const {
    return inverse_root(squares / static_cast<float>(width), eps);
  }
};

template <simd::Isa>
void prepare_cpu(const PrepareParams& p);
void prepare_cuda(const PrepareParams& p, const gpu::Queue& queue);

}  // namespace spotweld::dsa
