// A LatentCache as kernels see it: where a slot's entry is, and what is where in it.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/check.hpp"
#include "core/fast_divmod.hpp"
#include "core/rows.hpp"
#include "quant/formats/fp8.hpp"
#include "spotweld/dsa.hpp"

namespace spotweld::dsa {

/// The latent values under one scale, in an entry that has scales.
inline constexpr int kTileWidth = 128;

enum class EntryLayout : std::uint8_t {
  kPlain,     ///< The latent's codes.
  kWithRope,  ///< Then the RoPE values' codes.
  kTiled,     ///< Then a float32 for each tile, and the RoPE values in bfloat16.
};

/// A row of bytes. Its wider fields are little-endian, and need have no alignment unless kAligned.
template <bool kAligned>
struct Entry {
  Row bytes;
  std::int64_t width;  ///< Of the latent.

  /// In a tiled entry, where the scale of a column is, and where a RoPE value is.
  SPOTWELD_INLINE std::int64_t scale_at(std::uint64_t column) const {
    return width + static_cast<std::int64_t>(column / kTileWidth * sizeof(float));
  }
  SPOTWELD_INLINE std::int64_t rope_at(int index) const { return scale_at(width) + 2 * index; }

  template <class Word>
  SPOTWELD_INLINE void put(std::int64_t at, Word word) const {
    if constexpr (kAligned) {
      *reinterpret_cast<Word*>(bytes.data + at) = word;
    } else {
      for (int i = 0; i < int{sizeof word}; ++i) byte(at + i) = word >> (8 * i);
    }
  }

  template <class Word>
  SPOTWELD_INLINE Word get(std::int64_t at) const {
    if constexpr (kAligned) return *reinterpret_cast<const Word*>(bytes.data + at);
    Word word = 0;
    for (int i = 0; i < int{sizeof word}; ++i) word |= Word{byte(at + i)} << (8 * i);
    return word;
  }

 private:
  SPOTWELD_INLINE std::uint8_t& byte(std::int64_t at) const {
    return bytes.as<std::uint8_t>()[at * bytes.step];
  }
};

struct PagedCache {
  Rows entries;  ///< Along a page, and then from page to page.
  FastDivmod page_size;
  std::uint32_t slots = 0;
  EntryLayout layout = EntryLayout::kPlain;
  std::int64_t width = 0;
  float scale = 1;
  float inverse_scale = 1;
  const float* device_scale = nullptr;  ///< Takes the place of those two.

  SPOTWELD_INLINE bool holds(std::int64_t slot) const {
    return static_cast<std::uint64_t>(slot) < slots;
  }

  /// Entries start on multiples of 8 bytes, and are contiguous and compact().
  bool regular() const { return entries.aligned_to(8) && entries.compact(); }

  template <bool kRegular = false>
  SPOTWELD_INLINE Entry<kRegular> entry(std::int64_t slot) const {
    const auto [page, place] = page_size(static_cast<std::uint32_t>(slot));
    return {entries[std::conditional_t<kRegular, CompactRowIndex, RowIndex>{place, page, 0}],
            width};
  }

  SPOTWELD_INLINE float load_scale() const { return device_scale ? *device_scale : scale; }

  /// What makes values into codes, given load_scale().
  SPOTWELD_INLINE Divisor divisor(float loaded_scale) const {
    return device_scale ? Divisor::of(loaded_scale) : Divisor{inverse_scale, 1, 1};
  }
};

/// A tile's scale, 2^ceil(log2(max(amax / 448, 1e-4))). An infinity makes it infinite.
struct TileScale {
  float scale;
  float inverse;

  /// `amax` is the tile's largest magnitude, NaN aside.
  SPOTWELD_INLINE static TileScale of(float amax) {
    if (amax == kInfinity) return {kInfinity, 0};
    // 448 is 1.75 * 2^8, and this sum carries into the exponent if the significand is above 1.75.
    const std::uint32_t carried = bits_of(at_least(amax, 448 * 0x1p-13F)) + 0x1FFFFF;
    const std::uint32_t bits = (carried & kInfinityBits) - (8U << 23);
    return {from_bits(bits), from_bits((254U << 23) - bits)};
  }
};

/// Validates a cache of latents `width` wide. Name it to `check` where an input or an output goes.
PagedCache check_cache(Check& check, const LatentCache& cache, std::int64_t width,
                       Check::Access access);

}  // namespace spotweld::dsa
