// write_kv_cache on the CPU. One thread takes a head of k and the same head of v. It copies their
// bits, or divides them by the head's scale and rounds once to E4M3.
#include "kv_cache/write_params.hpp"
#include "quant/cpu/codes_cpu.hpp"
#include "simd/parallel.hpp"

namespace spotweld {
namespace {

using namespace simd;

template <class T>
__attribute__((flatten, noinline)) void write_head(const Row& in, const Row& cached,
                                                   std::int64_t width, float scale) {
  if (cached.dtype != DType::kFloat8E4M3) return copy_columns<T>(in, cached, width);
  const Divisor divisor = Divisor::of(scale);
  for_each_chunk(width, [&](Columns columns) {
    const Floats loaded = load_as<T>(in, columns);
    float values[kLanes];
    __builtin_memcpy(values, &loaded, sizeof values);
    store_codes<DType::kFloat8E4M3>(values, divisor, false, cached, columns);
  });
}

}  // namespace

template <>
void write_kv_cache_cpu<kThisIsa>(const KvWriteParams& p) {
  with_dtype(p.k.first.dtype, [&]<class T> {
    for_each_task(p.rows(), p.rows() * (p.k_width + p.v_width), [&](std::int64_t row) {
      const RowIndex index = p.locate(row);
      const std::int64_t head = index.along[0], slot = p.slot_of(index).index_at(0);
      if (!p.contains(slot)) return;
      const RowIndex cached = p.locate_in_cache(slot, head);
      write_head<T>(p.k[index], p.cache.k[cached], p.k_width, p.cache.k_scale[head]);
      write_head<T>(p.v[index], p.cache.v[cached], p.v_width, p.cache.v_scale[head]);
    });
  });
}

}  // namespace spotweld
