// A paged cache of keys and values, as the kernels that read and write it see it.
#pragma once

#include <cstdint>

#include "core/check.hpp"
#include "core/fast_divmod.hpp"
#include "core/fault.hpp"
#include "core/formats.hpp"
#include "core/rows.hpp"
#include "spotweld/kv_cache.hpp"

namespace spotweld {

/// The scales of the keys or of the values, by KV head.
struct HeadScales {
  Row scales;        ///< The caller's tensor. Its step is 0 if the heads share one scale.
  float number = 1;  ///< The scale of every head, if there is no tensor.

  SPOTWELD_INLINE float operator[](std::int64_t head) const {
    return scales ? scales.as<float>()[head * scales.step] : number;
  }

  /// The fault of a scale that is not positive and finite, or none.
  SPOTWELD_INLINE static Fault fault_of(float scale, std::int64_t head) {
    return scale > 0 && scale < kInfinity ? Fault{} : Fault{Fault::kCacheScale, 0, 0, head};
  }
};

struct KvPages {
  Rows k, v;  ///< Indexed by {KV head, place in the page, page}.
  HeadScales k_scale, v_scale;
  FastDivmod page_size;
  std::uint32_t num_pages = 0;
};

/// Throws unless the keys and the values have the ranks and the sizes of a cache.
void check_kv_cache_shapes(std::string_view op, const KvCache& cache);

/// Validates a cache for tokens of `dtype`, and registers it with `check`: as inputs if `access` is
/// kRead, and otherwise as outputs. On the CPU a bad scale throws at once.
KvPages check_kv_cache(Check& check, const KvCache& cache, DType dtype, Check::Access access);

}  // namespace spotweld
