#pragma once

#include "dsa/paged_cache.hpp"

namespace spotweld::dsa {

/// check_cache(), for one that sparse_attention can read.
PagedCache check_attended_cache(Check& check, const LatentCache& cache, std::int64_t width,
                                Check::Access access);

}  // namespace spotweld::dsa
