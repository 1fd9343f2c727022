// The CPU's attention kernel for sequences of up to kMaxDecodeQueries queries.
//
// There are too few rows to fill the SIMD lanes, so the lanes run along the head. Each step of the
// online softmax takes kLanes keys and values, and converts them to FP32 in registers. A score has
// kPairs partial sums, which a tree adds up. Everything stays in FP32 until the output is rounded.
//
// So that several threads can share a long sequence, its keys are dealt to kSplits splits in blocks
// of kSplitBlock. Each split has a softmax of its own, and their results are merged in order, even
// if one thread computes them all. A key's position alone decides its split, its step and its lane,
// and a masked key changes nothing. So a row has the same bits whatever rows are beside it.
#pragma once

#include <cstddef>

#include "attention/cpu/query_tile_cpu.hpp"
#include "simd/column_pairs.hpp"
#include "simd/transpose.hpp"

namespace spotweld::fmha {
inline namespace SPOTWELD_ISA {

inline constexpr int kMaxDecodeRows = 16;
inline constexpr int kSplits = 8;
inline constexpr int kSplitBlock = 128;

/// The number of splits that the keys before `end` occupy. It is at least 1.
inline int splits_before(int end) {
  return larger(smaller(ceil_div(end, kSplitBlock), kSplits), 1);
}

/// A view of the softmax of a tile's rows over some of their keys.
class PartialResult {
 public:
  /// The vectors that one row takes.
  static constexpr int row_size(int v_dim) { return 2 + ceil_div(v_dim, kLanes); }

  PartialResult(const QueryTile& tile, Floats* memory)
      : tile_(tile), memory_(memory), row_size_(row_size(tile.values().width)) {}

  /// Every lane holds the max. The sum is that of all the lanes.
  Floats& max(int row) const { return memory_[row * row_size_]; }
  Floats& sum(int row) const { return memory_[row * row_size_ + 1]; }
  Floats* acc(int row) const { return &memory_[row * row_size_ + 2]; }

  void clear() const {
    __builtin_memset(memory_, 0, sizeof(Floats) * tile_.rows() * row_size_);
    for (int row = 0; row < tile_.rows(); ++row) max(row) = Floats::all(kNoMax);
  }

  void merge(const PartialResult& other) const {
    for (int row = 0; row < tile_.rows(); ++row) {
      const float both = at_least(max(row)[0], other.max(row)[0]);
      const Floats ours = Floats::all(tile_.weight(max(row)[0], both));
      const Floats theirs = Floats::all(tile_.weight(other.max(row)[0], both));
      max(row) = Floats::all(both);
      for (int i = row * row_size_ + 1; i < (row + 1) * row_size_; ++i) {
        memory_[i] = fma(memory_[i], ours, other.memory_[i] * theirs);
      }
    }
  }

  void finish() const {
    for (int row = 0; row < tile_.rows(); ++row) {
      tile_.finish(row, max(row)[0], sum(row).sum(), acc(row), 1);
    }
  }

 private:
  const QueryTile& tile_;
  Floats* memory_;
  int row_size_;
};

/// The layout of a thread's workspace while it decodes.
struct DecodeWorkspace {
  static constexpr int kResultSize = kMaxDecodeRows * PartialResult::row_size(kMaxHeadDim);
  static constexpr int kSharedSize = 2752;  ///< This fills the workspace.

  Floats q[kMaxDecodeRows * kMaxChunks];
  Floats staging[kLanes * kMaxChunks];
  Floats total[kResultSize], split[kResultSize];
  /// If threads share the splits of a tile, they leave the results here, in the caller's workspace.
  Floats shared[kSharedSize];

  static DecodeWorkspace& of_this_thread() {
    static_assert(sizeof(DecodeWorkspace) == kWorkspaceBytes);
    return *static_cast<DecodeWorkspace*>(thread_workspace());
  }
};

template <class T>
class DecodeKernel {
 public:
  explicit DecodeKernel(const QueryTile& tile)
      : tile_(tile),
        workspace_(DecodeWorkspace::of_this_thread()),
        visible_(tile.visible()),
        qk_chunks_(chunks_of(tile.keys().width)),
        v_chunks_(chunks_of(tile.values().width)) {
    for (int row = 0; row < tile.rows(); ++row) {
      tile.load_query(row, workspace_.q + row * qk_chunks_, 1);
    }
    for (int i = 0; i < tile.rows() * qk_chunks_; ++i) {
      workspace_.q[i] = to_pair_order<T>(workspace_.q[i]);
    }
  }

  /// Computes all the splits, and writes the output.
  void run() {
    const PartialResult total(tile_, workspace_.total), part(tile_, workspace_.split);
    run_split(0, total);
    for (int split = 1; split < splits_before(visible_.end); ++split) {
      run_split(split, part);
      total.merge(part);
    }
    total.finish();
  }

  /// Computes the softmax over the keys of one split.
  void run_split(int split, const PartialResult& result) {
    result.clear();
    Step steps[2];
    locate(steps[0], split, visible_.begin / kLanes * kLanes);
    for (int i = 0; steps[i].exists(); i ^= 1) {
      Step &step = steps[i], &next = steps[i ^ 1];
      locate(next, split, step.first + kLanes);
      add(step, next.exists() ? next : step, result);
    }
    for (int row = 0; row < tile_.rows(); ++row) {
      Floats* acc = result.acc(row);
      for (int i = 0; i < v_chunks_; ++i) acc[i] = from_pair_order<T>(acc[i]);
    }
  }

 private:
  static constexpr int kChunkBytes = kLanes * sizeof(typename T::Element);
  static constexpr int kMicroRows = kRegisterLanes == 4 ? 1 : 4;
  /// The registers that a microkernel can spare for accumulators.
  static constexpr int kAccumulators = kRegisterLanes == 16 ? 16 : 12;

  using Addresses = const std::byte* [kLanes];

  /// The kLanes keys from `first` on. Only the lanes from `begin` up to `end` have a visible one.
  struct Step {
    int first, begin, end;
    Addresses keys, values;

    bool exists() const { return begin < end; }
  };

  /// Finds the first step of a split at or after the key `first`.
  void locate(Step& step, int split, int first) const {
    const int block = first / kSplitBlock, skipped = (split + kSplits - block % kSplits) % kSplits;
    step.first = skipped == 0 ? first : (block + skipped) * kSplitBlock;
    const KeyRange range = overlap(visible_, step.first, kLanes);
    step.begin = step.end = 0;
    if (range.begin >= range.end) return;
    step.begin = range.begin - step.first, step.end = range.end - step.first;
    tile_.locate(range, step.keys + step.begin, step.values + step.begin);
    fill_unused(step, step.keys);
    fill_unused(step, step.values);
  }

  /// Makes the lanes without a key repeat one, so that the microkernels need not test for them.
  static void fill_unused(const Step& step, Addresses& rows) {
    for (int i = 0; i < step.begin; ++i) rows[i] = rows[step.begin];
    for (int i = step.end; i < kLanes; ++i) rows[i] = rows[step.begin];
  }

  void stage_if_needed(KvOperand operand, const Step& step, Addresses& rows) {
    if (!operand.needs_staging()) return;
    for (int i = step.begin; i < step.end; ++i) {
      rows[i] = operand.stage<T>(rows[i], workspace_.staging + i * chunks_of(operand.width));
    }
    fill_unused(step, rows);
  }

  void add(Step& step, const Step& next, const PartialResult& result) {
    stage_if_needed(tile_.keys(), step, step.keys);
    for_each_group<kMicroRows>(tile_.rows(), [&]<int kRows>(int row) { score<kRows>(row, step); });
    tile_.cap(scores_, tile_.rows());
    for (int row = 0; row < tile_.rows(); ++row) weigh(row, step.first, result);
    stage_if_needed(tile_.values(), step, step.values);
    for_each_group<kMicroRows>(
        tile_.rows(), [&]<int kRows>(int row) { add_values<kRows>(row, step, next, result); });
  }

  /// Multiplies kRows queries by the keys of a step, while it prefetches the values.
  template <int kRows>
  __attribute__((noinline)) void score(int first_row, const Step& step) {
    constexpr int kFitting = kAccumulators / (kRows * kPairRegisters);
    constexpr int kKeys = kFitting >= 4 ? 4 : kFitting >= 2 ? 2 : 1;
    const int chunks = qk_chunks_;
    const Floats* q = workspace_.q + first_row * chunks;
    FloatRegister partials[kRows][kLanes];
    for (int key = 0; key < kLanes; key += kKeys) {
      FloatRegister acc[kKeys][kRows][kPairRegisters] = {};
      for (int chunk = 0; chunk < chunks; ++chunk) {
#pragma GCC unroll 4
        for (int n = 0; n < kKeys; ++n) {
          prefetch_lines<kChunkBytes>(step.values[key + n], chunk * kChunkBytes);
#pragma GCC unroll 4
          for (int part = 0; part < kPairRegisters; ++part) {
            const ColumnPairs k = widen_pairs<T>(step.keys[key + n] + chunk * kChunkBytes, part);
#pragma GCC unroll 4
            for (int m = 0; m < kRows; ++m) {
              const Floats& query = q[m * chunks + chunk];
              FloatRegister& sum = acc[n][m][part];
              sum = multiply_add(query.part[part], k.first, sum);
              sum = multiply_add(query.part[kPairRegisters + part], k.second, sum);
            }
          }
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kKeys * kRows; ++i) {
        partials[i % kRows][key + i / kRows] = fold(acc[i / kRows][i % kRows]);
      }
    }
    for (int m = 0; m < kRows; ++m) {
      scores_[first_row + m] =
          Floats::from([&](int i) { return sum_each(partials[m] + i * kRegisterLanes); });
    }
  }

  /// The levels of a score's tree that lie between registers. sum_each() has the others.
  template <int kStep = 1>
  SPOTWELD_INLINE static FloatRegister fold(const FloatRegister* parts) {
    if constexpr (kStep == kPairRegisters) {
      return parts[0];
    } else {
      return fold<2 * kStep>(parts) + fold<2 * kStep>(parts + kStep);
    }
  }

  /// Turns a row's scores into weights, and finds the factor that brings its sums to the new max.
  SPOTWELD_INLINE void weigh(int row, int first_key, const PartialResult& result) {
    Floats scores = scores_[row];
    if (const KeyRange visible = tile_.visible(row); !visible.covers(first_key, kLanes)) {
      const auto lane_of = [&](std::int64_t key) { return static_cast<float>(key - first_key); };
      scores =
          QueryTile::mask(scores, lane_by_lane([](int i) { return static_cast<float>(i); }),
                          Floats::all(lane_of(visible.begin)), Floats::all(lane_of(visible.end)));
    }
    const float old_max = result.max(row)[0], max = at_least(spread_largest(scores)[0], old_max);
    corrections_[row] = tile_.weight(old_max, max);
    scores_[row] = tile_.weight(scores, Floats::all(max));
    result.max(row) = Floats::all(max);
    result.sum(row) = fma(result.sum(row), Floats::all(corrections_[row]), scores_[row]);
  }

  /// Adds the weighted values of a step to kRows rows, while it prefetches the next keys.
  template <int kRows>
  __attribute__((noinline)) void add_values(int first_row, const Step& step, const Step& next,
                                            const PartialResult& result) const {
    constexpr int kParts = kRows * kRegisters < kAccumulators ? kPairRegisters : 1;
    const auto* weights = reinterpret_cast<const float*>(scores_ + first_row);
    for (int chunk = 0; chunk < v_chunks_; ++chunk) {
      for (int first_part = 0; first_part < kPairRegisters; first_part += kParts) {
        ColumnPairs acc[kRows][kParts] = {};
        for (int key = step.begin; key < step.end; ++key) {
          prefetch_lines<kChunkBytes>(next.keys[key], chunk * kChunkBytes);
#pragma GCC unroll 4
          for (int i = 0; i < kParts; ++i) {
            const ColumnPairs v =
                widen_pairs<T>(step.values[key] + chunk * kChunkBytes, first_part + i);
#pragma GCC unroll 4
            for (int m = 0; m < kRows; ++m) {
              const FloatRegister weight = splat(weights[m * kLanes + key]);
              acc[m][i] = {multiply_add(weight, v.first, acc[m][i].first),
                           multiply_add(weight, v.second, acc[m][i].second)};
            }
          }
        }
#pragma GCC unroll 4
        for (int m = 0; m < kRows; ++m) {
          const FloatRegister correction = splat(corrections_[first_row + m]);
          FloatRegister* total = result.acc(first_row + m)[chunk].part + first_part;
#pragma GCC unroll 4
          for (int i = 0; i < kParts; ++i) {
            FloatRegister &first = total[i], &second = total[kPairRegisters + i];
            first = multiply_add(first, correction, acc[m][i].first);
            second = multiply_add(second, correction, acc[m][i].second);
          }
        }
      }
    }
  }

  const QueryTile& tile_;
  DecodeWorkspace& workspace_;
  KeyRange visible_;
  int qk_chunks_, v_chunks_;
  Floats scores_[kMaxDecodeRows];  ///< One lane for each key.
  float corrections_[kMaxDecodeRows];
};

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::fmha
