// The microkernels of `blocked_matmul`, which add a slice of x times a panel of the weight to FP32
// accumulators, up to kRows rows at a time.
//
// Both operands are packed as 32-bit words, each of which holds one float or two adjacent bfloat16
// columns. The panel has one vector for each word along K. The rows of x are kPitch words apart,
// and are padded to a multiple of kRows. A microkernel goes along K in steps of kStepWords words,
// and calls `on_step()` at each.
#pragma once

#include <cstdint>

#include "simd/access.hpp"
#include "simd/amx.hpp"
#include "simd/column_pairs.hpp"
#include "simd/panel.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

inline constexpr int kStepWords = 16;

/// For words that are floats if kColumns is 1, and otherwise pairs for `vdpbf16ps`.
///
/// Each element is summed in order within runs of 128 columns, and then the runs are added in
/// order. The error of such a sum grows more slowly with K than that of a single run.
template <int kColumns>
struct VectorMicrokernel {
  static constexpr int kWordColumns = kColumns;
  static constexpr int kRows = kPanelMicroRows;
  static constexpr int kSliceWords = 128;
  static constexpr int kPitch = kSliceWords;
  /// Packing a row of either operand takes as long as multiplying it by this many rows.
  static constexpr int kPackingCost = 16 * kColumns;

  /// `vdpbf16ps` adds the upper half of a word first, so the halves are swapped to keep the order.
  SPOTWELD_INLINE static FloatRegister pack(FloatRegister words) {
    const auto bits = reinterpret_cast<WordRegister>(words);
    return kColumns == 1 ? words : reinterpret_cast<FloatRegister>(bits << 16 | bits >> 16);
  }

  template <class OnStep>
  void operator()(const float* x, int rows, const Floats* panel, int steps, Floats* total,
                  OnStep on_step) const {
    // A few shorter passes spare most of the padding.
    constexpr int kFewer = kRows > 4 ? kRows - 2 : kRows;
    int row = 0;
    for (; kFewer < kRows && row < rows && (rows - row - 1) % kRows < kFewer; row += kFewer) {
      add_rows<kFewer>(x + row * kPitch, panel, steps, total + row, on_step);
    }
    for (; row < rows; row += kRows) {
      add_rows<kRows>(x + row * kPitch, panel, steps, total + row, on_step);
    }
  }

 private:
  template <int kCount, class OnStep>
  static void add_rows(const float* x, const Floats* panel, int steps, Floats* total,
                       OnStep on_step) {
    constexpr int kRunSteps = 128 / (kStepWords * kColumns);
    for (; steps > 0; steps -= kRunSteps) {
      Floats acc[kCount] = {};
      for (int step = 0; step < steps && step < kRunSteps; ++step) {
        on_step();
#pragma GCC unroll 16
        for (int k = 0; k < kStepWords; ++k, ++x, ++panel) {
#pragma GCC unroll 8
          for (int i = 0; i < kCount; ++i) acc[i] = add(x[i * kPitch], *panel, acc[i]);
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kCount; ++i) total[i] = total[i] + acc[i];
    }
  }

  SPOTWELD_INLINE static Floats add(float word, const Floats& words, const Floats& acc) {
    if constexpr (kColumns == 1) return fma(Floats::all(word), words, acc);
    const PackedPairs x{
        reinterpret_cast<FloatRegister>(__builtin_bit_cast(std::uint32_t, word) + WordRegister{})};
    return Floats::from([&](int i) { return add_products(x, {words.part[i]}, acc.part[i]); });
  }
};

/// For pairs of bfloat16. The calling thread's tiles are set up while this lives.
class AmxMicrokernel {
 public:
  static constexpr int kWordColumns = 2;
  static constexpr int kRows = AmxTiles::kBlock;
  static constexpr int kSliceWords = 128;
  /// The padding spreads a tile over the caches' sets.
  static constexpr int kPitch = kSliceWords + kStepWords;
  static constexpr int kPackingCost = 128;

  SPOTWELD_INLINE static FloatRegister pack(FloatRegister words) { return words; }

  template <class OnStep>
  void operator()(const float* x, int rows, const Floats* panel, int steps, Floats* total,
                  OnStep on_step) const {
    for (int row = 0; row < rows; row += kRows) {
      tiles_.load_block(total + row);
      for (int word = 0; word < steps * kStepWords; word += kStepWords) {
        tiles_.add_to_block</*kStreamsA=*/true>(x + row * kPitch + word, kPitch * sizeof *x,
                                                panel + word);
        // The products wait for the next block's accumulators, so those are brought into L1.
        constexpr int kBytesPerWord = kRows * sizeof(Floats) / kSliceWords;
        prefetch_lines<kStepWords * kBytesPerWord, /*kToL1=*/true>(total + row + kRows,
                                                                   word * kBytesPerWord);
        on_step();
      }
      tiles_.store_block(total + row);
    }
  }

 private:
  AmxTiles tiles_;
};

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
