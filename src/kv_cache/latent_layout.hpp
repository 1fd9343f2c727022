// The layout of the latent cache: where a token's entry is, and what its bytes hold.
//
// Multi-head latent attention (MLA) caches no keys or values. It caches one low-rank vector for
// each token, the latent, which all heads share and which serves as both K and V. The latent cache
// holds the latents as FP8 (E4M3) codes, in pages. A token's bytes are its entry, and an entry is
// addressed by its slot, which is `page * page_size + offset`. The layouts are a stored format: see
// LatentCache in spotweld/dsa.hpp.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/check.hpp"
#include "core/fast_divmod.hpp"
#include "core/rows.hpp"
#include "quant/formats/fp8.hpp"
#include "spotweld/dsa.hpp"

namespace spotweld::dsa {

/// The latent values that share one scale in EntryLayout::kTiled.
inline constexpr int kTileWidth = 128;

enum class EntryLayout : std::uint8_t {
  kPlain,     ///< The latent's codes alone.
  kWithRope,  ///< The latent's codes, then the codes of the RoPE values.
  kTiled,     ///< The latent's codes, a float32 scale for each tile, then bfloat16 RoPE values.
};

/// One token's bytes in the cache. Fields wider than a byte are little-endian. Unless kAligned,
/// they are accessed byte by byte, so the entry may have any alignment and stride.
template <bool kAligned>
struct Entry {
  Row bytes;
  std::int64_t width;  ///< The number of values in the latent.

  /// The byte offsets, in a kTiled entry, of a column's scale and of a RoPE value.
  SPOTWELD_INLINE std::int64_t scale_offset(std::uint64_t column) const {
    return width + static_cast<std::int64_t>(column / kTileWidth * sizeof(float));
  }
  SPOTWELD_INLINE std::int64_t rope_offset(int index) const {
    return scale_offset(width) + 2 * index;
  }

  template <class Word>
  SPOTWELD_INLINE void put(std::int64_t offset, Word word) const {
    if constexpr (kAligned) {
      *reinterpret_cast<Word*>(bytes.data + offset) = word;
    } else {
      for (int i = 0; i < int{sizeof word}; ++i) byte(offset + i) = word >> (8 * i);
    }
  }

  template <class Word>
  SPOTWELD_INLINE Word get(std::int64_t offset) const {
    if constexpr (kAligned) return *reinterpret_cast<const Word*>(bytes.data + offset);
    Word word = 0;
    for (int i = 0; i < int{sizeof word}; ++i) word |= Word{byte(offset + i)} << (8 * i);
    return word;
  }

 private:
  SPOTWELD_INLINE std::uint8_t& byte(std::int64_t offset) const {
    return bytes.as<std::uint8_t>()[offset * bytes.step];
  }
};

/// A validated LatentCache, in the form that kernels take.
struct PagedCache {
  Rows entries;  ///< Indexed by {offset in the page, page}.
  FastDivmod page_size;
  std::uint32_t slots = 0;
  EntryLayout layout = EntryLayout::kPlain;
  std::int64_t width = 0;
  float scale = 1;
  float inverse_scale = 1;
  const float* device_scale = nullptr;  ///< If set, it overrides `scale` and `inverse_scale`.

  SPOTWELD_INLINE bool contains(std::int64_t slot) const {
    return static_cast<std::uint64_t>(slot) < slots;
  }

  /// True if kernels can use vector accesses and 32-bit strides for the entries.
  bool vectorizable() const { return entries.aligned_to(8) && entries.compact(); }

  template <bool kVectorized = false>
  SPOTWELD_INLINE Entry<kVectorized> entry(std::int64_t slot) const {
    const auto [page, offset] = page_size(static_cast<std::uint32_t>(slot));
    return {entries[std::conditional_t<kVectorized, CompactRowIndex, RowIndex>{offset, page, 0}],
            width};
  }

  SPOTWELD_INLINE float load_scale() const { return device_scale ? *device_scale : scale; }

  /// Returns the divisor that turns values into codes, given the result of load_scale(). A scale on
  /// the device divides exactly, and a scale from the host multiplies by its reciprocal.
  SPOTWELD_INLINE Divisor divisor(float loaded_scale) const {
    return device_scale ? Divisor::of(loaded_scale) : Divisor{inverse_scale, 1, 1};
  }
};

/// A tile's scale, 2^ceil(log2(max(amax / 448, 1e-4))), and its reciprocal. The scale of a tile
/// that holds an infinity is infinite.
struct TileScale {
  float scale;
  float inverse;

  /// `amax` is the tile's largest magnitude, ignoring NaN.
  SPOTWELD_INLINE static TileScale of(float amax) {
    if (amax == kInfinity) return {kInfinity, 0};
    // 448 is 1.75 * 2^8, and this sum carries into the exponent if the significand is above 1.75.
    const std::uint32_t rounded_up = bits_of(at_least(amax, 448 * 0x1p-13F)) + 0x1FFFFF;
    const std::uint32_t bits = (rounded_up & kInfinityBits) - (8U << 23);
    return {from_bits(bits), from_bits((254U << 23) - bits)};
  }
};

/// Validates a cache of latents `width` wide, and registers it with `check`. Call this among the
/// operator's inputs if it reads the cache, and among the outputs if it writes it.
PagedCache check_cache(Check& check, const LatentCache& cache, std::int64_t width,
                       Check::Access access);

}  // namespace spotweld::dsa
