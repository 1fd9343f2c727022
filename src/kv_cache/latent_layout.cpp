// Validation of a LatentCache.
#include "kv_cache/latent_layout.hpp"

#include <algorithm>
#include <cmath>
#include <string>

namespace spotweld::dsa {
namespace {

constexpr std::int64_t kMaxSlots = std::int64_t{1} << 31;

/// Infers the layout from the size of an entry. If none fits, the error lists the sizes that would.
EntryLayout layout_of(const Argument& argument, std::int64_t bytes, std::int64_t width) {
  const bool tiles = width > 0 && width % kTileWidth == 0;
  const std::int64_t scales_and_rope = width / kTileWidth * 4 + kRopeWidth * 2;
  if (bytes == width) return EntryLayout::kPlain;
  if (bytes - width == kRopeWidth && width > 0) return EntryLayout::kWithRope;
  if (bytes - width == scales_and_rope && tiles) return EntryLayout::kTiled;

  const auto plus = [&](std::uint64_t extra) { return std::to_string(width + extra); };
  std::string sizes = plus(0);
  if (width > 0) sizes += (tiles ? ", " : " or ") + plus(kRopeWidth);
  if (tiles) sizes += " or " + plus(scales_and_rope);
  argument.fail("entry size", sizes + " for latents of width " + plus(0), std::to_string(bytes));
}

void check_scale(const Check& check, float scale) {
  check.finite_and_above("scale", scale, 0);
  if (std::isinf(1 / scale)) check.fail("scale", "one with a finite reciprocal", to_string(scale));
}

}  // namespace

PagedCache check_cache(Check& check, const LatentCache& cache, std::int64_t width,
                       Check::Access access) {
  PagedCache paged;
  if (const auto* tensor = std::get_if<TensorView>(&cache.scale)) {
    check.input("scale", *tensor).scalar();
    paged.device_scale = static_cast<const float*>(tensor->data);
  } else {
    paged.scale = std::get<float>(cache.scale);
    check_scale(check, paged.scale);
    paged.inverse_scale = 1 / paged.scale;
  }

  const Dims& shape = cache.entries.shape;
  const Argument entries =
      check.input("cache", cache.entries, access).dtype({DType::kUInt8, DType::kFloat8E4M3});
  if (shape.rank() != 2 && shape.rank() != 3) {
    entries.fail("shape", "[pages, page_size, entry bytes] or [slots, entry bytes]",
                 to_string(shape));
  }
  const std::int64_t pages = shape.rank() == 3 ? shape[0] : 1;
  const std::int64_t page_size = shape[-2];
  if (page_size > kMaxSlots / std::max<std::int64_t>(pages, 1)) {
    entries.fail("shape", "of at most 2^31 slots", to_string(shape));
  }
  paged.layout = layout_of(entries, shape[-1], width);
  if (paged.layout == EntryLayout::kTiled && (paged.device_scale || paged.scale != 1)) {
    check.fail("scale", "1 for entries that have their own",
               paged.device_scale ? "a tensor" : to_string(paged.scale));
  }
  paged.entries = unmerged_rows(cache.entries);
  paged.page_size = FastDivmod(std::max<std::int64_t>(page_size, 1));
  paged.slots = pages * page_size;
  paged.width = width;
  return paged;
}

}  // namespace spotweld::dsa
