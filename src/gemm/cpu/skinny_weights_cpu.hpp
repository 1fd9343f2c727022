// The weights of `skinny_matmul`, which decodes them in registers.
//
// A weight says in what form its pairs of columns are multiplied, and pairs_of() puts a chunk of x
// in that form. A task's Decoder is opened on each slice, of at most kMaxSlice columns. Its
// with_decode() then calls `run(decode)`, where `decode(chunk, part, row, index)` decodes part of a
// chunk, given the chunk's row in the task and its number in the slice.
#pragma once

#include <cstdint>

#include "gemm/cpu/scaled_operand_cpu.hpp"
#include "gemm/scaled_params.hpp"
#include "simd/access.hpp"
#include "simd/column_pairs.hpp"
#include "simd/parallel.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// The Decoder of a weight that is stored as x is.
template <class Weight>
struct PlainDecoder {
  PlainDecoder(const Weight&, Columns) {}
  void open(Span) {}
  template <class Run>
  SPOTWELD_INLINE void with_decode(Run run) const {
    run([](const void* chunk, int part, int, std::int64_t) {
      return Weight::pairs_of(chunk, part);
    });
  }
};

/// A weight of T that is converted to FP32.
template <class T>
struct WidenedWeight {
  using Element = typename T::Element;
  using Pairs = ColumnPairs;
  template <int kMaxSlice>
  using Decoder = PlainDecoder<WidenedWeight>;

  const Matrix& stored;

  SPOTWELD_INLINE static Pairs pairs_of(const void* chunk, int part) {
    return widen_pairs<T>(chunk, part);
  }
};

/// A bfloat16 weight that `vdpbf16ps` multiplies as it is stored.
struct PackedWeight {
  using Element = BFloat16::Element;
  using Pairs = PackedPairs;
  template <int kMaxSlice>
  using Decoder = PlainDecoder<PackedWeight>;

  const Matrix& stored;

  SPOTWELD_INLINE static Pairs pairs_of(const void* chunk, int /*part*/) {
    Pairs pairs;
    __builtin_memcpy(&pairs, chunk, sizeof pairs);
    return pairs;
  }
};

/// One expert's E4M3 weight, as code * scale in FP32.
struct E4m3Weight {
  using Element = std::uint8_t;
  using Pairs = ColumnPairs;

  const ScaledMatrix& matrix;
  int expert;
  Matrix stored{matrix.codes_of(0, expert), matrix.codes.stride_bytes};

  /// Each chunk must have a single scale.
  static bool suits(const ScaledMatrix& matrix) {
    return matrix.dtype() == DType::kFloat8E4M3 && matrix.block_columns.divisor() % kLanes == 0;
  }

  SPOTWELD_INLINE static Pairs pairs_of(const float* chunk, int part) {
    return widen_pairs<Float32>(chunk, part);
  }

  template <int kMaxSlice>
  class Decoder {
   public:
    Decoder(const E4m3Weight& weight, Columns rows) : weight_(weight), rows_(rows) {}

    /// Looks up the scale of every chunk. Rows in the same blocks share a table.
    __attribute__((noinline)) void open(Span slice) {
      const ScaledMatrix& matrix = weight_.matrix;
      const std::byte* previous = nullptr;
      int tables = 0;
      for (int row = 0; row < kLanes; ++row) {
        const Row scales = matrix.scales_of(rows_.first + row % rows_.count, weight_.expert);
        if (row == 0 || scales.data != previous) look_up(scales, slice, tables_[tables++]);
        scales_[row] = tables_[tables - 1];
        previous = scales.data;
      }
      scales_have_factor_ = fold_factor(tables, ceil_div(slice.count, kLanes));
    }

    template <class Run>
    SPOTWELD_INLINE void with_decode(Run run) const {
      if (scales_have_factor_) return run(Decode<true>{scales_});
      run(Decode<false>{scales_});
    }

   private:
    static constexpr int kMaxChunks = kMaxSlice / kLanes;
    static constexpr float kFactor = float16_factor(DType::kFloat8E4M3);

    template <bool kScalesHaveFactor>
    struct Decode {
      const float* const* scales;

      SPOTWELD_INLINE Pairs operator()(const void* chunk, int part, int row,
                                       std::int64_t index) const {
        const auto [first, second] = widen_as_float16(static_cast<const Element*>(chunk), part);
        const float scale = scales[row][index];
        if constexpr (kScalesHaveFactor) return {first * scale, second * scale};
        return {first * kFactor * scale, second * kFactor * scale};
      }
    };

    /// Multiplies the scales by kFactor and returns true, unless one of them would overflow. The
    /// factor is a power of two, so the decoded values are the same either way.
    SPOTWELD_INLINE bool fold_factor(int tables, int chunks) {
      int overflows = 0;
      for (int table = 0; table < tables; ++table) {
#pragma omp simd reduction(| : overflows)
        for (int i = 0; i < chunks; ++i) {
          overflows |= __builtin_fabsf(tables_[table][i]) > __FLT_MAX__ / kFactor;
        }
      }
      if (overflows != 0) return false;
      for (int table = 0; table < tables; ++table) {
#pragma omp simd
        for (int i = 0; i < chunks; ++i) tables_[table][i] *= kFactor;
      }
      return true;
    }

    SPOTWELD_INLINE void look_up(const Row& scales, Span slice, float* table) const {
      const ScaledMatrix& matrix = weight_.matrix;
      if (scales.dtype == DType::kFloat8E8M0 && matrix.block_columns.divisor() == kLanes) {
        return look_up_mxfp8(scales, {slice.first / kLanes, ceil_div(slice.count, kLanes)}, table);
      }
      for (std::int64_t begin = 0, end = 0; begin < slice.count; begin = end) {
        const auto column = static_cast<std::uint32_t>(slice.first + begin);
        end += matrix.block_columns.divisor() - matrix.block_columns(column).remainder;
        const FloatRegister scale = splat(matrix.scale(scales, column));
        // A block's last vector may reach into the next block, which then overwrites those scales.
        for (std::int64_t k = begin; k < end && k < slice.count; k += kRegisterLanes * kLanes) {
          __builtin_memcpy(table + k / kLanes, &scale, sizeof scale);
        }
      }
    }

    /// With a scale for every chunk, decoding them one by one would take longer than the product.
    SPOTWELD_INLINE void look_up_mxfp8(const Row& scales, Span blocks, float* table) const {
      constexpr int kAdjacent = ScaleTiles::kBlocks;
      const auto* source = scales.as<const std::uint8_t>();
      std::uint8_t codes[kMaxChunks + kAdjacent];
      int skipped = 0;
      if (weight_.matrix.tiled) {
        skipped = static_cast<int>(blocks.first % kAdjacent);
        source += ScaleTiles::block_offset(blocks.first - skipped);
        for (int i = 0; i < skipped + blocks.count; i += kAdjacent, source += ScaleTiles::kBytes) {
          __builtin_memcpy(codes + i, source, kAdjacent);
        }
      } else {
        for (int i = 0; i < blocks.count; ++i) codes[i] = source[(blocks.first + i) * scales.step];
      }
#pragma omp simd
      for (int i = 0; i < blocks.count; ++i) table[i] = decode_e8m0(codes[skipped + i]);
    }

    const E4m3Weight& weight_;
    Columns rows_;
    bool scales_have_factor_ = false;
    const float* scales_[kLanes];
    float tables_[kLanes][kMaxChunks + kRegisterLanes];
  };

 private:
  /// The values of as_float16() for part of a chunk.
  SPOTWELD_INLINE static Pairs widen_as_float16(const Element* chunk, [[maybe_unused]] int part) {
    using Halves = std::uint16_t __attribute__((vector_size(sizeof(FloatRegister))));
#if defined(__AVX512F__)
    const auto codes = _mm512_cvtepi8_epi16(_mm256_loadu_epi8(chunk));
#elif defined(__AVX2__)
    const auto codes = _mm256_cvtepi8_epi16(_mm_unpacklo_epi64(
        _mm_loadu_si64(chunk + 8 * part), _mm_loadu_si64(chunk + 8 * part + kPairs)));
#else
    Halves codes = {};
    for (int i = 0; i < 2 * kRegisterLanes; ++i) {
      const int column = part * kRegisterLanes + i % kRegisterLanes + i / kRegisterLanes * kPairs;
      codes[i] = static_cast<std::int8_t>(chunk[column]);
    }
#endif
    // The top bit of the exponent holds a copy of the sign. Adding one to the code flips that bit
    // for a NaN alone, so the two bits differ exactly where the exponent must be all ones.
    const Halves shifted = reinterpret_cast<Halves>(codes) << 7;
    const Halves halves = shifted ^ ((shifted + 0x80) & 0x4000);
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      return Pairs{
          Float16::widen(__builtin_shufflevector(halves, halves, kLane...)),
          Float16::widen(__builtin_shufflevector(halves, halves, (kLane + kRegisterLanes)...))};
    }
    (std::make_integer_sequence<int, kRegisterLanes>{});
  }
};

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
