// The two products of the CPU's prefill kernel, on FMA instructions or on AMX.
//
// Either class holds the keys and values of one step in its own format, at the start of the
// thread's workspace. Keys are numbered within the step, and multiplied in blocks of kBlock. Scores
// have one vector for each key, and queries and accumulators one for each column, with a lane for
// each row of a panel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/cpu/query_tile_cpu.hpp"
#include "simd/amx.hpp"
#include "simd/panel.hpp"
#include "simd/transpose.hpp"

namespace spotweld::fmha {
inline namespace SPOTWELD_ISA {

template <int kBlock>
KeyRange whole_blocks(KeyRange range) {
  return {range.begin / kBlock * kBlock, round_up(range.end, kBlock)};
}

/// Converts the keys and values to FP32, and rounds nothing.
class FmaProducts {
 public:
  /// A multiple of kPanelMicroRows in every build.
  static constexpr int kKeys = 72;
  static constexpr int kBlock = 1;

  static constexpr std::size_t bytes(int qk_dim, int v_dim) {
    return sizeof(float) * kKeys * (pitch(qk_dim) + pitch(v_dim));
  }

  FmaProducts(const QueryTile& tile, void* memory)
      : k_(tile.keys()),
        v_(tile.values()),
        keys_(static_cast<float*>(memory)),
        values_(keys_ + kKeys * pitch(k_.width)) {}

  void prepare_queries(Floats* /*q*/) const {}

  /// `keys` and `values` have the addresses of the rows in `range`.
  void load(KeyRange range, const std::byte* const* keys, const std::byte* const* values) {
    convert(k_, keys, range.end - range.begin, keys_ + range.begin * pitch(k_.width));
    convert(v_, values, range.end - range.begin, values_ + range.begin * pitch(v_.width));
  }

  __attribute__((noinline)) void score(const Floats* q, KeyRange range, Floats* scores) const {
    const int step = pitch(k_.width);
    for_each_group<kPanelMicroRows>(
        range.end,
        [&]<int kCount>(int first) {
          Floats acc[kCount] = {};
          multiply_panel(keys_ + first * step, step, 1, q, k_.width, acc);
#pragma GCC unroll 8
          for (int i = 0; i < kCount; ++i) scores[first + i] = acc[i];
        },
        range.begin);
  }

  /// Computes total = total * correction + weights @ V.
  __attribute__((noinline)) void add_values(const Floats* weights, KeyRange range,
                                            const Floats& correction, Floats* total) const {
    const int step = pitch(v_.width);
    for_each_group<kPanelMicroRows>(v_.width, [&]<int kCount>(int first) {
      Floats acc[kCount] = {};
      multiply_panel(values_ + range.begin * step + first, 1, step, weights + range.begin,
                     range.end - range.begin, acc);
#pragma GCC unroll 8
      for (int i = 0; i < kCount; ++i) total[first + i] = fma(total[first + i], correction, acc[i]);
    });
  }

 private:
  /// The floats from one converted row to the next. The padding spreads a column over L1's sets.
  static constexpr int pitch(int width) { return round_up(width, kLanes) + kLanes / 2; }

  /// Writes the `count` keys or values at `rows` to `target` in FP32.
  __attribute__((noinline)) static void convert(KvOperand operand, const std::byte* const* rows,
                                                int count, float* target) {
    operand.with_type([&]<class T> {
      constexpr int kChunkBytes = kLanes * sizeof(typename T::Element), kRowsAhead = 8;
      Floats staging[kMaxChunks];
      for (int i = 0; i < count; ++i, target += pitch(operand.width)) {
        const std::byte* source =
            operand.needs_staging() ? operand.stage<T>(rows[i], staging) : rows[i];
        const std::byte* ahead = rows[smaller(i + kRowsAhead, count - 1)];
        for (int chunk = 0; chunk < chunks_of(operand.width); ++chunk) {
          prefetch_lines<kChunkBytes, /*kToL1=*/true>(ahead, chunk * kChunkBytes);
          for (int part = 0; part < kRegisters; ++part) {
            typename T::Register stored;
            __builtin_memcpy(&stored, source + (chunk * kRegisters + part) * sizeof stored,
                             sizeof stored);
            const FloatRegister widened = T::widen(stored);
            __builtin_memcpy(target + chunk * kLanes + part * kRegisterLanes, &widened,
                             sizeof widened);
          }
        }
      }
    });
  }

  KvOperand k_, v_;
  float *keys_, *values_;
};

/// For bfloat16 alone. It copies the keys, transposes the values, and rounds the weights to
/// bfloat16. The products run on whole blocks of 32, which are padded with zeros.
class AmxProducts {
 public:
  static constexpr int kKeys = 128;
  static constexpr int kBlock = AmxTiles::kBlock;

  static constexpr std::size_t bytes(int qk_dim, int v_dim) {
    return kKeys * pitch(qk_dim) + round_up(v_dim, kBlock) * pitch(kKeys);
  }

  AmxProducts(const QueryTile& tile, void* memory)
      : k_(tile.keys()),
        v_(tile.values()),
        keys_(static_cast<std::byte*>(memory)),
        values_(keys_ + kKeys * pitch(k_.width)) {}

  void prepare_queries(Floats* q) const {
    for (int i = 0; i < round_up(k_.width, kBlock); i += 2)
      q[i / 2] = bfloat16_pairs(q[i], q[i + 1]);
  }

  __attribute__((noinline)) void load(KeyRange range, const std::byte* const* keys,
                                      const std::byte* const* values) {
    const auto row_at = [&](const std::byte* const* rows, int key) {
      return range.contains(key) ? rows[key - range.begin] : nullptr;
    };
    const KeyRange blocks = whole_blocks<kBlock>(range);
    for (int key = blocks.begin; key < blocks.end; ++key) {
      for (int column = 0; column < k_.width; column += kLanes) {
        const Chunk chunk = read(k_, row_at(keys, key), column);
        __builtin_memcpy(keys_ + key * pitch(k_.width) + 2 * column, &chunk, sizeof chunk);
      }
    }
    // A word holds one column of two keys, so a transpose of words moves 64 keys.
    for (int key = range.begin / (2 * kLanes) * (2 * kLanes); key < range.end; key += 2 * kLanes) {
      for (int column = 0; column < v_.width; column += kLanes) {
        Floats square[kLanes];
        for (int i = 0; i < kLanes; ++i) {
          square[i] = interleave(read(v_, row_at(values, key + 2 * i), column),
                                 read(v_, row_at(values, key + 2 * i + 1), column));
        }
        transpose(square);
        for (int i = 0; i < kLanes; ++i)
          __builtin_memcpy(values_ + (column + i) * pitch(kKeys) + 2 * key, square + i,
                           sizeof(Floats));
      }
    }
  }

  void score(const Floats* q, KeyRange range, Floats* scores) const {
    for (int key = whole_blocks<kBlock>(range).begin; key < range.end; key += kBlock) {
      tiles_.multiply</*kAdds=*/false>(keys_ + key * pitch(k_.width), pitch(k_.width), q,
                                       round_up(k_.width, kBlock), scores + key);
    }
  }

  /// Computes total = total * correction + weights @ V. It overwrites the weights.
  __attribute__((noinline)) void add_values(Floats* weights, KeyRange range,
                                            const Floats& correction, Floats* total) const {
    const auto [begin, end] = whole_blocks<kBlock>(range);
    for (int key = begin; key < range.begin; ++key) weights[key] = Floats::all(0);
    for (int key = range.end; key < end; ++key) weights[key] = Floats::all(0);
    for (int key = begin; key < end; key += 2)
      weights[(key - begin) / 2] = bfloat16_pairs(weights[key], weights[key + 1]);
    for (int column = 0; column < v_.width; ++column) total[column] = total[column] * correction;
    for (int column = 0; column < v_.width; column += kBlock) {
      tiles_.multiply</*kAdds=*/true>(values_ + column * pitch(kKeys) + 2 * begin, pitch(kKeys),
                                      weights, end - begin, total + column);
    }
  }

 private:
  using HalfRegister = std::uint16_t __attribute__((vector_size(kRegisterLanes * 2)));
  /// kLanes columns of a key or a value.
  struct Chunk {
    HalfRegister part[kRegisters];
  };

  /// The bytes from one row to the next. The padding spreads a tile over L1's sets.
  static constexpr std::int64_t pitch(int width) {
    return 2 * (round_up(width, 2 * kBlock) + kBlock);
  }

  /// A null row, and the columns past the end of a row, are zeros.
  SPOTWELD_INLINE static Chunk read(const KvOperand& operand, const std::byte* row, int column) {
    Chunk chunk;
    if (row != nullptr && operand.layout.step == 1 && column + kLanes <= operand.width) [[likely]] {
      __builtin_memcpy(&chunk, row + 2 * column, sizeof chunk);
      return chunk;
    }
    std::uint16_t elements[kLanes] = {};
    for (int i = 0; row != nullptr && i < smaller(operand.width - column, kLanes); ++i) {
      elements[i] = reinterpret_cast<const std::uint16_t*>(row)[(column + i) * operand.layout.step];
    }
    __builtin_memcpy(&chunk, elements, sizeof chunk);
    return chunk;
  }

  SPOTWELD_INLINE static Floats interleave(const Chunk& even, const Chunk& odd) {
    return Floats::from([&](int i) {
      const auto widen = [i](const Chunk& chunk) {
        return __builtin_convertvector(chunk.part[i], WordRegister);
      };
      return reinterpret_cast<FloatRegister>(widen(even) | widen(odd) << 16);
    });
  }

  AmxTiles tiles_;
  KvOperand k_, v_;
  std::byte *keys_, *values_;
};

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::fmha
