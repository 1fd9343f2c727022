#include "bindings/ffi/export.hpp"
#include "bindings/ffi/kv_cache.hpp"

namespace spotweld::ffi {

void write_kv_cache(In<"k"> k, In<"v"> v, In<"slots", kIndices> slots, KvCacheOut cache,
                    CurrentStream stream) {
  spotweld::write_kv_cache(k, v, cache, slots, stream);
}
SPOTWELD_FFI_OPERATOR(write_kv_cache)

}  // namespace spotweld::ffi
