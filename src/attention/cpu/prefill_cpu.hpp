// The CPU's attention kernel for sequences of many queries.
//
// The SIMD lanes run along the rows, which are held transposed in panels of kLanes. So keys and
// values need no transposing, and the softmax never crosses lanes. A task converts kPrefillKeys
// keys and values at a time to FP32. Each of its panels then takes a step of the online softmax
// over those that the panel can see.
//
// Everything stays in FP32 until the output is rounded. The steps begin at multiples of
// kPrefillKeys, so no bit depends on the number of panels in a task.
#pragma once

#include <cstddef>

#include "attention/cpu/query_tile_cpu.hpp"
#include "simd/panel.hpp"
#include "simd/transpose.hpp"

namespace spotweld::fmha {
inline namespace SPOTWELD_ISA {

/// A multiple of kPanelMicroRows in every build.
inline constexpr int kPrefillKeys = 72;

/// The floats from one converted row to the next. The padding spreads a column over L1's sets.
constexpr int pitch(int width) { return round_up(width, kLanes) + kLanes / 2; }
constexpr std::size_t converted_bytes(int width) {
  return sizeof(float) * kPrefillKeys * pitch(width);
}
constexpr std::size_t panel_bytes(int width) { return sizeof(Floats) * round_up(width, kLanes); }

static_assert(2 * (converted_bytes(kMaxHeadDim) + panel_bytes(kMaxHeadDim)) <= kWorkspaceBytes);

class PrefillKernel {
 public:
  /// The most panels that a task may have.
  static int max_panels(const Params& p) {
    const std::size_t room = kWorkspaceBytes - converted_bytes(p.qk_dim) - converted_bytes(p.v_dim);
    return smaller(static_cast<int>(room / (panel_bytes(p.qk_dim) + panel_bytes(p.v_dim))),
                   kMaxPanels);
  }

  explicit PrefillKernel(const QueryTile& tile)
      : tile_(tile),
        qk_dim_(tile.keys().width),
        v_dim_(tile.values().width),
        panel_count_(ceil_div(tile.rows(), kLanes)) {
    auto* unused = static_cast<std::byte*>(thread_workspace());
    const auto take = [&](std::size_t bytes) {
      void* const taken = unused;
      unused += bytes;
      return taken;
    };
    keys_ = static_cast<float*>(take(converted_bytes(qk_dim_)));
    values_ = static_cast<float*>(take(converted_bytes(v_dim_)));
    for (int i = 0; i < panel_count_; ++i) {
      panels_[i].rows = span_at(i * kLanes, kLanes, tile.rows());
      panels_[i].q = static_cast<Floats*>(take(panel_bytes(qk_dim_)));
      panels_[i].acc = static_cast<Floats*>(take(panel_bytes(v_dim_)));
    }
  }

  void run() {
    for (int i = 0; i < panel_count_; ++i) start(panels_[i]);
    const KeyRange visible = tile_.visible();
    for (int first = visible.begin / kPrefillKeys * kPrefillKeys; first < visible.end;
         first += kPrefillKeys) {
      const KeyRange range = overlap(visible, first, kPrefillKeys);
      const std::byte *keys[kPrefillKeys], *values[kPrefillKeys];
      tile_.locate(range, keys, values);
      convert(tile_.keys(), keys, range.end - range.begin, keys_);
      convert(tile_.values(), values, range.end - range.begin, values_);
      for (int i = 0; i < panel_count_; ++i) step(panels_[i], range);
    }
    for (int i = 0; i < panel_count_; ++i) finish(panels_[i]);
  }

 private:
  static constexpr int kMaxPanels = 8;

  struct Panel {
    Span rows;
    Floats *q, *acc;  ///< One vector for each column.
    Floats max, sum;

    int first_row() const { return static_cast<int>(rows.first); }
    int last_row() const { return static_cast<int>(rows.end() - 1); }
  };

  /// Loads the queries of a panel, and clears its sums.
  void start(Panel& panel) const {
    if (panel.rows.count < kLanes) __builtin_memset(panel.q, 0, panel_bytes(qk_dim_));
    for (int i = 0; i < panel.rows.count; ++i) {
      tile_.load_query(panel.first_row() + i, panel.q + i, kLanes);
    }
    for (int column = 0; column < qk_dim_; column += kLanes) transpose(panel.q + column);
    __builtin_memset(panel.acc, 0, panel_bytes(v_dim_));
    panel.max = Floats::all(kNoMax);
    panel.sum = Floats::all(0);
  }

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

  /// Adds to a panel those of the converted keys that it can see.
  void step(Panel& panel, KeyRange converted) {
    const auto [begin, end] = overlap(tile_.visible(panel.first_row(), panel.last_row()),
                                      converted.begin, converted.end - converted.begin);
    if (begin >= end) return;
    const int skipped = begin - converted.begin, count = end - begin;
    score(panel, keys_ + skipped * pitch(qk_dim_), count);
    tile_.cap(scores_, count);
    mask(panel, begin, count);
    const Floats correction = weigh(panel, count);
    add_values(panel, values_ + skipped * pitch(v_dim_), count, correction);
  }

  __attribute__((noinline)) void score(const Panel& panel, const float* keys, int count) {
    const int step = pitch(qk_dim_);
    for_each_group<kPanelMicroRows>(count, [&]<int kCount>(int first) {
      Floats acc[kCount] = {};
      multiply_panel(keys + first * step, step, 1, panel.q, qk_dim_, acc);
#pragma GCC unroll 8
      for (int i = 0; i < kCount; ++i) scores_[first + i] = acc[i];
    });
  }

  /// Hides from each row the keys that it cannot see. Only steps at the edge of the mask have any.
  void mask(const Panel& panel, int first_key, int count) {
    if (tile_.visible(panel.first_row()).covers(first_key, count) &&
        tile_.visible(panel.last_row()).covers(first_key, count)) {
      return;
    }
    const auto edge = [&](int KeyRange::*which) {
      return lane_by_lane([&](int lane) {
        const int row = smaller(panel.first_row() + lane, panel.last_row());
        return static_cast<float>(tile_.visible(row).*which - std::int64_t{first_key});
      });
    };
    const Floats begin = edge(&KeyRange::begin), end = edge(&KeyRange::end);
    for (int i = 0; i < count; ++i) {
      scores_[i] = QueryTile::mask(scores_[i], Floats::all(static_cast<float>(i)), begin, end);
    }
  }

  /// Turns the scores into weights. Returns the factor that brings earlier sums to the new max.
  __attribute__((noinline)) Floats weigh(Panel& panel, int count) {
    Floats max = panel.max, sum = Floats::all(0);
    for (int i = 0; i < count; ++i) max = greater(scores_[i], max);
    for (int i = 0; i < count; ++i) {
      scores_[i] = tile_.weight(scores_[i], max);
      sum = sum + scores_[i];
    }
    const Floats correction = tile_.weight(panel.max, max);
    panel.max = max;
    panel.sum = fma(panel.sum, correction, sum);
    return correction;
  }

  __attribute__((noinline)) void add_values(Panel& panel, const float* values, int count,
                                            const Floats& correction) const {
    for_each_group<kPanelMicroRows>(v_dim_, [&]<int kCount>(int first) {
      Floats acc[kCount] = {};
      multiply_panel(values + first, 1, pitch(v_dim_), scores_, count, acc);
      Floats* total = panel.acc + first;
#pragma GCC unroll 8
      for (int i = 0; i < kCount; ++i) total[i] = fma(total[i], correction, acc[i]);
    });
  }

  void finish(Panel& panel) const {
    for (int column = 0; column < v_dim_; column += kLanes) transpose(panel.acc + column);
    for (int i = 0; i < panel.rows.count; ++i) {
      tile_.finish(panel.first_row() + i, panel.max[i], panel.sum[i], panel.acc + i, kLanes);
    }
  }

  const QueryTile tile_;
  int qk_dim_, v_dim_, panel_count_;
  float *keys_, *values_;
  Panel panels_[kMaxPanels];
  Floats scores_[kPrefillKeys];  ///< One lane for each row of the current panel.
};

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::fmha
