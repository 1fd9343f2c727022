// Validates a paged cache of keys and values.
#include "kv_cache/kv_cache.hpp"

namespace spotweld {
namespace {

HeadScales check_head_scales(Check& check, std::string_view name,
                             const std::variant<float, TensorView>& given, const TensorView& keys) {
  const auto* scale = std::get_if<TensorView>(&given);
  if (keys.dtype != DType::kFloat8E4M3 && (scale != nullptr || std::get<float>(given) != 1)) {
    check.fail(name, "absent unless the cache is float8_e4m3fn", "a scale");
  }
  if (scale == nullptr) {
    check.finite_and_above(name, std::get<float>(given), 0);
    return {{}, std::get<float>(given)};
  }
  const std::int64_t kv_heads = keys.shape[2];
  const Argument argument = check.input(name, *scale).dtype({DType::kFloat32});
  const bool is_shared = scale->numel() == 1;
  if (!is_shared) argument.shape({kv_heads});
  const HeadScales scales{{static_cast<std::byte*>(scale->data), is_shared ? 0 : scale->strides[0],
                           DType::kFloat32, true}};
  for (std::int64_t head = 0; scale->device.is_cpu() && head < kv_heads; ++head) {
    raise_fault(check, HeadScales::fault_of(scales[head], head));
  }
  return scales;
}

}  // namespace

void check_kv_cache_shapes(std::string_view op, const KvCache& cache) {
  constexpr std::int64_t kLimit = std::int64_t{1} << 31;
  const Argument keys(op, "k_cache", &cache.k), values(op, "v_cache", &cache.v);
  keys.rank(4, "[pages, page_size, kv_heads, D]");
  values.rank(4, "[pages, page_size, kv_heads, D]");
  const Dims& shape = cache.k.shape;
  if (shape[0] >= kLimit || shape[1] < 1 || shape[1] >= kLimit) {
    keys.fail("shape", "that of fewer than 2^31 pages, with 1 to 2^31 - 1 tokens each",
              to_string(shape));
  }
  values.shape({shape[0], shape[1], shape[2], cache.v.shape[3]});
}

KvPages check_kv_cache(Check& check, const KvCache& cache, DType dtype, Check::Access access) {
  check_kv_cache_shapes(check.op(), cache);
  const HeadScales k_scale = check_head_scales(check, "k_scale", cache.k_scale, cache.k);
  const HeadScales v_scale = check_head_scales(check, "v_scale", cache.v_scale, cache.k);
  const auto add = [&](std::string_view name, const TensorView& tensor) {
    return access == Check::Access::kRead ? check.input(name, tensor) : check.output(name, tensor);
  };
  add("k_cache", cache.k).dtype({dtype, DType::kFloat8E4M3});
  add("v_cache", cache.v).dtype({cache.k.dtype});
  return {unmerged_rows(cache.k),
          unmerged_rows(cache.v),
          k_scale,
          v_scale,
          FastDivmod(cache.k.shape[1]),
          static_cast<std::uint32_t>(cache.k.shape[0])};
}

}  // namespace spotweld
