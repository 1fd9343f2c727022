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

  /// Sets 32 vectors of `c` to a @ b, or adds that to them if kAdds. `a` is 32 rows of bfloat16
  /// that are `a_stride` bytes apart. `b` has one vector of bfloat16_pairs() for every two columns
  /// of `a`. `depth` is a multiple of kBlock.
  template <bool kAdds>
  SPOTWELD_INLINE void multiply(const void* a, std::int64_t a_stride, const Floats* b, int depth,
                                Floats* c) const {
    if constexpr (kMayUseAmx) {
      constexpr std::int64_t kStride = sizeof(Floats);
      const auto quarter = [](auto* vectors, int row, int column) {
        return reinterpret_cast<const std::byte*>(vectors + 16 * row) + 64 * column;
      };
#define SPOTWELD_LOAD(tile, address, stride) \
  asm volatile("tileloadd (%0,%1,1), %%tmm" #tile::"r"(address), "r"(stride) : "memory")
#define SPOTWELD_STORE(tile, address) \
  asm volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(address), "r"(kStride) : "memory")
      if constexpr (kAdds) {
        SPOTWELD_LOAD(0, quarter(c, 0, 0), kStride);
        SPOTWELD_LOAD(1, quarter(c, 0, 1), kStride);
        SPOTWELD_LOAD(2, quarter(c, 1, 0), kStride);
        SPOTWELD_LOAD(3, quarter(c, 1, 1), kStride);
      } else {
        asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
      }
      const auto* upper = static_cast<const std::byte*>(a);
      for (int k = 0; k < depth; k += kBlock, upper += 2 * kBlock, b += kBlock / 2) {
        SPOTWELD_LOAD(4, upper, a_stride);
        SPOTWELD_LOAD(6, quarter(b, 0, 0), kStride);
        asm volatile("tdpbf16ps %tmm6, %tmm4, %tmm0");
        SPOTWELD_LOAD(7, quarter(b, 0, 1), kStride);
        asm volatile("tdpbf16ps %tmm7, %tmm4, %tmm1");
        SPOTWELD_LOAD(5, upper + 16 * a_stride, a_stride);
        asm volatile("tdpbf16ps %tmm6, %tmm5, %tmm2; tdpbf16ps %tmm7, %tmm5, %tmm3");
      }
      SPOTWELD_STORE(0, quarter(c, 0, 0));
      SPOTWELD_STORE(1, quarter(c, 0, 1));
      SPOTWELD_STORE(2, quarter(c, 1, 0));
      SPOTWELD_STORE(3, quarter(c, 1, 1));
#undef SPOTWELD_LOAD
#undef SPOTWELD_STORE
    }
  }
};

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
