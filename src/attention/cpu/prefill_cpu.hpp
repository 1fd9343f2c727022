// The CPU's attention kernel for sequences of many queries.
//
// The SIMD lanes run along the rows, which are held transposed in panels of kLanes. So the softmax
// never crosses lanes. A task loads a step of keys and values at a time, in the format that
// products_cpu.hpp chooses. Each of its panels then takes a step of the online softmax over those
// that the panel can see.
//
// Scores and sums are FP32. The steps begin at multiples of their size, so no bit depends on the
// number of panels in a task.
#pragma once

#include <cstddef>

#include "attention/cpu/products_cpu.hpp"

namespace spotweld::fmha {
inline namespace SPOTWELD_ISA {

constexpr std::size_t panel_bytes(int width) { return sizeof(Floats) * round_up(width, kLanes); }

template <class Products>
class PrefillKernel {
  static constexpr int kKeys = Products::kKeys;
  static_assert(Products::bytes(kMaxHeadDim, kMaxHeadDim) + 2 * panel_bytes(kMaxHeadDim) <=
                kWorkspaceBytes);

 public:
  /// The most panels that a task may have.
  static int max_panels(const Params& p) {
    const std::size_t room = kWorkspaceBytes - Products::bytes(p.qk_dim, p.v_dim);
    return smaller(static_cast<int>(room / (panel_bytes(p.qk_dim) + panel_bytes(p.v_dim))),
                   kMaxPanels);
  }

  explicit PrefillKernel(const QueryTile& tile)
      : tile_(tile),
        products_(tile, thread_workspace()),
        qk_dim_(tile.keys().width),
        v_dim_(tile.values().width),
        panel_count_(ceil_div(tile.rows(), kLanes)) {
    auto* unused = static_cast<std::byte*>(thread_workspace()) + Products::bytes(qk_dim_, v_dim_);
    const auto take = [&](int width) {
      void* const taken = unused;
      unused += panel_bytes(width);
      return static_cast<Floats*>(taken);
    };
    for (int i = 0; i < panel_count_; ++i) {
      panels_[i].rows = span_at(i * kLanes, kLanes, tile.rows());
      panels_[i].q = take(qk_dim_);
      panels_[i].acc = take(v_dim_);
    }
  }

  void run() {
    for (int i = 0; i < panel_count_; ++i) start(panels_[i]);
    const KeyRange visible = tile_.visible();
    if (visible.begin < visible.end) {
      // A zero weight does not cancel a NaN, so what a block holds must not depend on the tile.
      const auto [begin, end] = whole_blocks<Products::kBlock>(visible);
      const KeyRange loaded = overlap(tile_.visible_to_sequence(), begin, end - begin);
      for (int first = visible.begin / kKeys * kKeys; first < visible.end; first += kKeys) {
        const std::byte *keys[kKeys], *values[kKeys];
        tile_.locate(overlap(loaded, first, kKeys), keys, values);
        products_.load(in_step(loaded, first), keys, values);
        for (int i = 0; i < panel_count_; ++i) step(panels_[i], first);
      }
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
    products_.prepare_queries(panel.q);
    __builtin_memset(panel.acc, 0, panel_bytes(v_dim_));
    panel.max = Floats::all(kNoMax);
    panel.sum = Floats::all(0);
  }

  /// The keys of `range` that are in the step from `first` on, counted from there.
  static KeyRange in_step(KeyRange range, int first) {
    const auto [begin, end] = overlap(range, first, kKeys);
    return {begin - first, end - first};
  }

  /// Adds to a panel the keys that it can see in the step from `first` on.
  void step(Panel& panel, int first) {
    const KeyRange range = in_step(tile_.visible(panel.first_row(), panel.last_row()), first);
    const int count = range.end - range.begin;
    if (count <= 0) return;
    products_.score(panel.q, range, scores_);
    Floats* const seen = scores_ + range.begin;
    tile_.cap(seen, count);
    mask(panel, first + range.begin, seen, count);
    const Floats correction = weigh(panel, seen, count);
    products_.add_values(scores_, range, correction, panel.acc);
  }

  /// Hides from each row the keys that it cannot see. Only steps at the edge of the mask have any.
  void mask(const Panel& panel, int first_key, Floats* scores, int count) const {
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
      scores[i] = QueryTile::mask(scores[i], Floats::all(static_cast<float>(i)), begin, end);
    }
  }

  /// Turns the scores into weights. Returns the factor that brings earlier sums to the new max.
  __attribute__((noinline)) Floats weigh(Panel& panel, Floats* scores, int count) const {
    Floats max = panel.max, sum = Floats::all(0);
    for (int i = 0; i < count; ++i) max = greater(scores[i], max);
    for (int i = 0; i < count; ++i) {
      scores[i] = tile_.weight(scores[i], max);
      sum = sum + scores[i];
    }
    const Floats correction = tile_.weight(panel.max, max);
    panel.max = max;
    panel.sum = fma(panel.sum, correction, sum);
    return correction;
  }

  void finish(Panel& panel) const {
    for (int column = 0; column < v_dim_; column += kLanes) transpose(panel.acc + column);
    for (int i = 0; i < panel.rows.count; ++i) {
      tile_.finish(panel.first_row() + i, panel.max[i], panel.sum[i], panel.acc + i, kLanes);
    }
  }

  const QueryTile tile_;
  Products products_;
  int qk_dim_, v_dim_, panel_count_;
  Panel panels_[kMaxPanels];
  Floats scores_[kKeys];  ///< One lane for each row of the current panel.
};

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::fmha
