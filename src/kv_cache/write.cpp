// The entry point of write_kv_cache, and the validation that it shares with its fused form.
#include <span>

#include "core/indices.hpp"
#include "core/views.hpp"
#include "kv_cache/write_params.hpp"

namespace spotweld {
namespace {

constexpr std::int64_t kWriteLimit = std::int64_t{1} << 30;

/// Checks that the keys or the values have the heads of their cache.
void check_heads_match(const Argument& argument, const TensorView& tensor, Dims tokens,
                       const TensorView& cache) {
  tokens.push_back(cache.shape[2]);
  tokens.push_back(cache.shape[3]);
  argument.shape(tokens);
  if (tensor.shape[-1] < 1 || tensor.shape[-1] >= kWriteLimit) {
    argument.fail("head size", "at least 1 and below 2^30", to_string(tensor.shape[-1]));
  }
}

}  // namespace

KvWriteParams check_kv_write(Check& check, const TensorView& k, const TensorView& v,
                             const KvCache& cache, const TensorView& slots) {
  const Argument keys(check.op(), "k", &k);
  if (k.rank() != 3) keys.rank(4, "[tokens, kv_heads, D] or [B, S, kv_heads, D]");
  const Dims tokens(std::span(k.shape.begin(), k.shape.end() - 2));
  const Argument values = check.input("v", v).dtype({k.dtype});
  check.input("slots", slots).dtype({DType::kInt32, DType::kInt64}).shape(tokens);

  KvWriteParams p;
  p.cache = check_kv_cache(check, cache, k.dtype, Check::Access::kWrite);
  check_heads_match(keys, k, tokens, cache.k);
  check_heads_match(values, v, tokens, cache.v);
  const std::int64_t rows = k.numel() / k.shape[-1];
  const std::int64_t num_slots = cache.k.shape[0] * cache.k.shape[1];
  if (rows >= kWriteLimit) {
    keys.fail("shape", "that of fewer than 2^30 heads over all its tokens", to_string(k.shape));
  }
  if (num_slots >= 2 * kWriteLimit) {
    check.fail("k_cache shape", "that of fewer than 2^31 slots", to_string(cache.k.shape));
  }
  check_indices(check, Fault::kSlot, slots, num_slots);
  if (rows == 0) return p;

  p.k = unmerged_rows(k);
  p.v = unmerged_rows(v);
  p.slots = unmerged_rows(as_rows(slots));
  p.num_slots = static_cast<std::uint32_t>(num_slots);
  p.tokens = static_cast<std::uint32_t>(slots.numel());
  p.sequence = FastDivmod(k.shape[-3]);
  p.kv_heads = FastDivmod(k.shape[-2]);
  p.k_width = k.shape[-1];
  p.v_width = v.shape[-1];
  return p;
}

void write_kv_cache(const TensorView& k, const TensorView& v, const KvCache& cache,
                    const TensorView& slots, Stream stream) {
  Check check("write_kv_cache");
  check.input("k", k).floating();
  KvWriteParams p = check_kv_write(check, k, v, cache, slots);
  if (p.tokens == 0) return;
  if (k.device.is_cpu()) {
    return simd::dispatch([&]<simd::Isa kIsa> { write_kv_cache_cpu<kIsa>(p); });
  }
  const gpu::Queue queue(k.device, stream);
  if constexpr (gpu::kBuilt) {
    p.faults = {check, queue.fault_record()};
    write_kv_cache_cuda(p, queue);
  }
}

}  // namespace spotweld
