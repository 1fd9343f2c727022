// Intel's Advanced Matrix Extensions (AMX), which multiply tiles of bfloat16 and accumulate in
// FP32. They treat subnormal values as zero.
#pragma once

#include <cstddef>
#include <cstdint>

#include "simd/floats.hpp"
#include "simd/isa.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// Only the AVX-512 build has AMX code, so a lower limit on the instruction set turns it off.
inline constexpr bool kMayUseAmx = kThisIsa == Isa::kAvx512;

/// Rounds two vectors to bfloat16, and returns each lane's pair in one word, with `even` in the low
/// half. That is the layout of AMX's right operand. Ties round away from zero. A NaN with bits
/// in its low half may be lost.
SPOTWELD_INLINE Floats bfloat16_pairs(const Floats& even, const Floats& odd) {
  return Floats::from([&](int i) {
    const auto rounded = [i](const Floats& x) {
      return reinterpret_cast<WordRegister>(x.part[i]) + 0x8000;
    };
    return reinterpret_cast<FloatRegister>(rounded(even) >> 16 | (rounded(odd) & 0xFFFF0000));
  });
}

/// The calling thread's eight tile registers, each set up as 16 rows of 64 bytes while this lives.
class AmxTiles {
 public:
  /// A block is 2 x 2 tiles of the result, and one step of a product is as deep.
  static constexpr int kBlock = 32;

  AmxTiles() {
    struct alignas(64) Config {
      std::uint8_t palette = 1, unused[15] = {};
      std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Config kConfig;
    if constexpr (kMayUseAmx) asm volatile("ldtilecfg %0" ::"m"(kConfig));
  }
  ~AmxTiles() {
    if constexpr (kMayUseAmx) asm volatile("tilerelease");
  }
  AmxTiles(const AmxTiles&) = delete;
  AmxTiles& operator=(const AmxTiles&) = delete;

  template <int kTile>
  SPOTWELD_INLINE void zero() const {
    if constexpr (kMayUseAmx) asm volatile("tilezero %%tmm%c0" ::"n"(kTile));
  }

  /// With kStreams, the rows do not displace what is in L1.
  template <int kTile, bool kStreams = false>
  SPOTWELD_INLINE void load(const void* rows, std::int64_t stride) const {
    if constexpr (kMayUseAmx && kStreams) {
      asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(rows), "r"(stride), "n"(kTile)
                   : "memory");
    } else if constexpr (kMayUseAmx) {
      asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(rows), "r"(stride), "n"(kTile) : "memory");
    }
  }

  template <int kTile>
  SPOTWELD_INLINE void store(void* rows, std::int64_t stride) const {
    if constexpr (kMayUseAmx) {
      asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(rows), "r"(stride), "n"(kTile)
                   : "memory");
    }
  }

  /// Adds tile kA times tile kB to tile kC.
  template <int kC, int kA, int kB>
  SPOTWELD_INLINE void add_product() const {
    if constexpr (kMayUseAmx) {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(kC), "n"(kA), "n"(kB));
    }
  }

  /// The block is held in tiles 0 to 3, and in memory it is 32 vectors.
  SPOTWELD_INLINE void load_block(const Floats* c) const {
    load<0>(c, sizeof *c);
    load<1>(right_half(c), sizeof *c);
    load<2>(c + 16, sizeof *c);
    load<3>(right_half(c + 16), sizeof *c);
  }

  SPOTWELD_INLINE void store_block(Floats* c) const {
    store<0>(c, sizeof *c);
    store<1>(right_half(c), sizeof *c);
    store<2>(c + 16, sizeof *c);
    store<3>(right_half(c + 16), sizeof *c);
  }

  /// Adds one step of multiply() to the block.
  template <bool kStreamsA = false>
  SPOTWELD_INLINE void add_to_block(const void* a, std::int64_t a_stride, const Floats* b) const {
    load<4, kStreamsA>(a, a_stride);
    load<6>(b, sizeof *b);
    add_product<0, 4, 6>();
    load<7>(right_half(b), sizeof *b);
    add_product<1, 4, 7>();
    load<5, kStreamsA>(static_cast<const std::byte*>(a) + 16 * a_stride, a_stride);
    add_product<2, 5, 6>();
    add_product<3, 5, 7>();
  }

  /// Sets 32 vectors of `c` to a @ b, or adds that to them if kAdds. `a` is 32 rows of bfloat16
  /// that are `a_stride` bytes apart. `b` has one vector of bfloat16_pairs() for every two columns
  /// of `a`. `depth` is a multiple of kBlock.
  template <bool kAdds>
  SPOTWELD_INLINE void multiply(const void* a, std::int64_t a_stride, const Floats* b, int depth,
                                Floats* c) const {
    if constexpr (kAdds) {
      load_block(c);
    } else {
      zero<0>(), zero<1>(), zero<2>(), zero<3>();
    }
    for (int k = 0; k < depth; k += kBlock) {
      add_to_block(static_cast<const std::uint16_t*>(a) + k, a_stride, b + k / 2);
    }
    store_block(c);
  }

 private:
  template <class Vector>
  SPOTWELD_INLINE static auto right_half(Vector* vector) -> decltype(+vector->part) {
    return vector->part + kRegisters / 2;
  }
};

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
