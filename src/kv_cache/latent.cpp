// The entry points of latent_write and latent_gather, which validate and pick a back end.
// latent_layout.hpp describes the cache.
#include "kv_cache/latent.hpp"

#include <algorithm>
#include <span>
#include <string>

#include "core/check.hpp"
#include "core/indices.hpp"
#include "core/views.hpp"
#include "kv_cache/latent_params.hpp"

namespace spotweld::dsa {
namespace {

Dims with_last(Dims leading, std::int64_t width) {
  leading.push_back(width);
  return leading;
}

/// If `inv_scale` is given, it overrides the cache's scale.
void write(const Latents& latents, const std::optional<TensorView>& weight,
           const LatentCache& cache, const TensorView& slots, float eps,
           std::optional<float> inv_scale, Stream stream) {
  const TensorView& kv = latents.kv;
  Check check("latent_write");
  check.input("kv", kv).activation();
  const std::int64_t width = kv.shape[-1];
  const Dims tokens(std::span(kv.shape.begin(), kv.shape.end() - 1));
  check.input("rope", latents.rope).dtype({kv.dtype}).shape(with_last(tokens, kRopeWidth));
  check.input("weight", weight).vector_for(kv);
  check.input("slots", slots).dtype({DType::kInt32, DType::kInt64}).shape(tokens);
  check.finite_and_not_negative("eps", eps);

  LatentWriteParams p;
  p.cache = check_cache(check, cache, width, Check::Access::kWrite);
  if (latents.rope && p.cache.layout == EntryLayout::kPlain) {
    check.fail("cache entry size", "one with room for rope", std::to_string(width));
  }
  if (inv_scale) {
    check.finite_and_above("inv_scale", *inv_scale, 0);
    p.cache.inverse_scale = *inv_scale;
  }
  check_indices(check, Fault::kSlot, with_rank(slots, 1), p.cache.slots);

  p.weight = first_row(weight);
  p.inverse_width = 1 / std::max(static_cast<float>(width), 1.0F);
  p.eps = eps;
  RowSpace space(kv.shape);
  space.bind(p.kv, kv);
  space.bind(p.rope, latents.rope);
  space.bind(p.slots, as_rows(slots));
  space.for_each_grid(p.grid, [&] {
    if (kv.device.is_cpu()) {
      return simd::dispatch([&]<simd::Isa kIsa> { latent_write_cpu<kIsa>(p); });
    }
    const gpu::Queue queue(kv.device, stream);
    if constexpr (gpu::kBuilt) {
      p.faults = {check, queue.fault_record()};
      latent_write_cuda(p, queue);
    }
  });
}

}  // namespace

void latent_write(const Latents& latents, const std::optional<TensorView>& weight,
                  const LatentCache& cache, const TensorView& slots, float eps, Stream stream) {
  write(latents, weight, cache, slots, eps, std::nullopt, stream);
}

void latent_write_by_inverse(const TensorView& kv, const TensorView& weight,
                             const TensorView& entries, const TensorView& slots, float eps,
                             float inv_scale, Stream stream) {
  write({kv}, weight, {entries}, slots, eps, inv_scale, stream);
}

void latent_gather(const LatentCache& cache, const TensorView& slots, std::int64_t width,
                   const TensorView& out, Stream stream) {
  Check check("latent_gather");
  check.input("slots", slots).dtype({DType::kInt32, DType::kInt64});
  if (width < 0) check.fail("width", "at least 0", std::to_string(width));
  LatentGatherParams p;
  p.cache = check_cache(check, cache, width, Check::Access::kRead);
  const Argument result = check.output("out", out).activation();
  const bool with_rope = out.shape[-1] - width == kRopeWidth;
  result.shape(with_last(slots.shape, with_rope ? out.shape[-1] : width));
  if (with_rope && p.cache.layout == EntryLayout::kPlain) {
    check.fail("cache entry size", "one with room for rope", std::to_string(width));
  }
  check_indices(check, Fault::kSlot, with_rank(slots, 1), p.cache.slots);

  RowSpace space(out.shape);
  space.bind(p.slots, as_rows(slots));
  space.bind(p.out, out);
  space.for_each_grid(p.grid, [&] {
    if (out.device.is_cpu()) {
      return simd::dispatch([&]<simd::Isa kIsa> { latent_gather_cpu<kIsa>(p); });
    }
    const gpu::Queue queue(out.device, stream);
    if constexpr (gpu::kBuilt) {
      p.faults = {check, queue.fault_record()};
      latent_gather_cuda(p, queue);
    }
  });
}

}  // namespace spotweld::dsa
