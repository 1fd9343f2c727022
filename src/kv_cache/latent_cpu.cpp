// latent_write and latent_gather on the CPU. One thread handles a whole token. A write makes one
// pass for the sum of squares, and then normalizes and encodes 128 values at a time.
#include "kv_cache/latent_entry_cpu.hpp"
#include "kv_cache/latent_params.hpp"
#include "quant/cpu/codes_cpu.hpp"
#include "simd/parallel.hpp"
#include "simd/row_sum.hpp"

namespace spotweld::dsa {
namespace {

using namespace simd;

constexpr DType kCodes = DType::kFloat8E4M3;

/// Returns the tile's amax, ignoring NaN. It compares bit patterns, which order as the magnitudes
/// do, because an integer maximum vectorizes.
float amax(const float (&tile)[kTileWidth]) {
  std::uint32_t largest = 0;
#pragma omp simd reduction(max : largest)
  for (const float value : tile) {
    const std::uint32_t bits = is_nan(value) ? 0 : bits_of(magnitude(value));
    largest = bits > largest ? bits : largest;
  }
  return from_bits(largest);
}

template <class T>
float inverse_rms(const LatentWriteParams& p, const Row& kv) {
  RowSum squares;
  for_each_chunk(p.grid.width, [&](Columns columns) {
    const Floats x = load_as<T>(kv, columns);
    squares.add(columns, x * x);
  });
  return p.inverse_rms(squares.total());
}

/// Writes the RoPE part of an entry, or zeros if `rope` is absent.
template <class T>
void write_rope(const PagedCache& cache, const Entry<false>& entry, const Row& rope,
                const Divisor& divisor) {
  for_each_chunk(kRopeWidth, [&](Columns columns) {
    const Floats loaded = rope ? load_as<T>(rope, columns) : Floats::all(0);
    float values[kLanes];
    __builtin_memcpy(values, &loaded, sizeof values);
    if (cache.layout == EntryLayout::kWithRope) {
      const Columns codes{entry.width + columns.first, kLanes};
      return store_codes<kCodes>(values, rope ? divisor : Divisor{1, 1, 1}, false, entry.bytes,
                                 codes);
    }
    for (int i = 0; i < kLanes; ++i) {
      entry.put<std::uint16_t>(entry.rope_offset(static_cast<int>(columns.first) + i),
                               encode_bf16(values[i]));
    }
  });
}

template <class T>
__attribute__((flatten)) void write_token(const LatentWriteParams& p, const RowIndex& index) {
  const PagedCache& cache = p.cache;
  const std::int64_t slot = p.slots[index].index_at(0);
  if (!cache.contains(slot)) return;
  const Entry<false> entry = cache.entry(slot);
  const Row kv = p.kv[index];
  const Floats rstd = Floats::all(p.weight ? inverse_rms<T>(p, kv) : 1);

  Divisor divisor = cache.divisor(cache.load_scale());
  for (std::int64_t begin = 0; begin < cache.width; begin += kTileWidth) {
    const std::int64_t end = cache.width - begin < kTileWidth ? cache.width : begin + kTileWidth;
    alignas(64) float tile[kTileWidth];
    for_each_chunk(begin, end, false, [&](Columns columns) {
      prefetch<T>(kv, columns, p.kv.stride_bytes[0]);
      Floats y = load_as<T>(kv, columns);
      if (p.weight) y = y * rstd * load<T>(p.weight, columns);
      __builtin_memcpy(tile + (columns.first - begin), &y, sizeof y);
    });
    if (cache.layout == EntryLayout::kTiled) {
      const auto [scale, inverse] = TileScale::of(amax(tile));
      entry.put(entry.scale_offset(begin), bits_of(scale));
      divisor = {inverse, 1, 1};
    }
    for_each_chunk(begin, end, false, [&](Columns columns) {
      store_codes<kCodes>(tile + (columns.first - begin), divisor, !cache.device_scale, entry.bytes,
                          columns);
    });
  }
  if (cache.layout != EntryLayout::kPlain) write_rope<T>(cache, entry, p.rope[index], divisor);
}

template <class T>
__attribute__((flatten)) void gather_token(const LatentGatherParams& p, const RowIndex& index) {
  const PagedCache& cache = p.cache;
  const Row out = p.out[index];
  const std::int64_t slot = p.slots[index].index_at(0);
  if (!cache.contains(slot)) {
    const Floats fill_value = Floats::all(LatentGatherParams::fill_value(slot));
    return for_each_chunk(p.grid.width, [&](Columns at) { store<T>(out, at, fill_value); });
  }
  const Entry<false> entry = cache.entry(slot);
  const float scale = cache.load_scale();
  const bool tiled = cache.layout == EntryLayout::kTiled;
  for_each_chunk(p.grid.width, [&](Columns columns) {
    // Except in a kTiled entry, the RoPE values are just more codes after the latent's.
    if (!tiled || columns.first < cache.width) {
      return store<T>(out, columns, load_latent(cache, entry, columns, scale));
    }
    float values[kLanes];
    const auto first = static_cast<int>(columns.first - cache.width);
    for (int i = 0; i < kLanes; ++i) values[i] = p.rope_value(entry, first + i, scale);
    store<T>(out, columns, __builtin_bit_cast(Floats, values));
  });
}

}  // namespace

template <>
void latent_write_cpu<kThisIsa>(const LatentWriteParams& p) {
  with_dtype(p.kv.first.dtype, [&]<class T> {
    for_each_row(p.grid, [&](const RowIndex& index) { write_token<T>(p, index); });
  });
}

template <>
void latent_gather_cpu<kThisIsa>(const LatentGatherParams& p) {
  with_dtype(p.out.first.dtype, [&]<class T> {
    for_each_row(p.grid, [&](const RowIndex& index) { gather_token<T>(p, index); });
  });
}

}  // namespace spotweld::dsa
