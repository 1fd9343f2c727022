// How the decode kernel shares out its work, with the lengths known only on the device.
//
// A sequence's keys are cut into runs, and run r belongs to split r % period. A key's position
// alone therefore decides which split adds it, and in which order. As in stream-K, the splits of
// all the work tiles of one KV head are laid end to end, each as long as its cost, and the whole is
// cut into equal ranges. A split belongs to the range in which it starts.
//
// A range has a CTA for each KV head. Those CTAs read the same keys at about the same time, and in
// most caches their heads lie side by side.
#pragma once

#include "attention/sm80/warp_gemms.cuh"

namespace spotweld::fmha {

struct DecodeParams : Params, SplitKv {
  FastDivmod ctas_per_range, ranges;
  int log2_run_keys, log2_period;
  QuantizedHeads quantized;
};

/// A CTA's place in its range: one run of one split of one work tile. Every thread holds the same.
class RunCursor {
 public:
  WorkTile work;
  KeyRange visible;    ///< The keys that some query of the sequence sees.
  int splits;          ///< Those that have a visible key, or 1 if none has.
  int split;           ///< Counted among those, in the order of their numbers.
  unsigned first_cta;  ///< The CTA that has the work tile's first split.
  int key;             ///< The first of the run.

  /// Reads the first of the sequences whose costs this thread adds up for start().
  __device__ __forceinline__ static Sequence read_first_sequence(const DecodeParams& p) {
    const int first = threadIdx.x * sequences_per_thread(p);
    return first < p.num_sequences ? p.sequence(first) : Sequence();
  }

  __device__ static int sequences_per_thread(const DecodeParams& p) {
    return ceil_div(p.num_sequences, kSm80Threads);
  }

  /// Moves to the first split that starts in this CTA's range or after it. Every thread of the CTA
  /// must call this. It stays in bounds even if the lengths change meanwhile.
  __device__ __forceinline__ void start(const DecodeParams& p, const Sequence& first_sequence) {
    __shared__ unsigned warp_costs[kSm80Warps];
    __shared__ __align__(16) std::byte found[sizeof(RunCursor)];
    // Visits this thread's sequences up to a cost of `limit`, and returns the cost of those passed.
    const auto walk = [&](unsigned limit) {
      unsigned passed = 0;
      work.sequence = first_sequence;
#pragma unroll 1
      for (int left = sequences_per_thread(p);;
           work.sequence = p.sequence(work.sequence.index + 1)) {
        const unsigned cost = enter(p);
        if (cost > limit - passed) return passed;
        passed += cost;
        if (--left == 0 || work.sequence.index + 1 == p.num_sequences) return passed;
      }
    };
    const unsigned mine = threadIdx.x * sequences_per_thread(p) < p.num_sequences ? walk(~0U) : 0;
    unsigned before = gpu::warp_inclusive_sum(mine), total = 0;
    if (gpu::lane_id() == gpu::kWarpSize - 1) warp_costs[gpu::warp_id()] = before;
    before -= mine;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < kSm80Warps; ++warp) {
      total += warp_costs[warp];
      if (warp < gpu::warp_id()) before += warp_costs[warp];
    }
    const auto [range_index, kv_head] = p.ctas_per_range(blockIdx.x);
    const unsigned range = max(p.ranges(total + p.ranges.divisor() - 1).quotient, kRunCost);
    const unsigned begin = range_index * range;
    end_ = min(begin + range, total);
    if (begin - before < mine) {
      position_ = before + walk(begin - before);
      const unsigned skipped = (begin - position_) / split_cost_, tile = skipped / splits;
      position_ += skipped * split_cost_, split = skipped % splits;
      work.kv_head = kv_head, work.first_row = tile * SplitKv::kTileRows;
      first_cta = (position_ - split * split_cost_) / range * p.kv_heads + kv_head;
      if (position_ < begin) next_split(p);
      key = first_key(p);
      reinterpret_cast<RunCursor&>(found) = *this;
    } else if (begin >= total && threadIdx.x == 0) {
      reinterpret_cast<RunCursor&>(found) = {};
    }
    __syncthreads();
    *this = reinterpret_cast<RunCursor&>(found);
  }

  /// False when the CTA's range is done.
  __device__ explicit operator bool() const { return position_ < end_; }

  __device__ bool ends_split(const DecodeParams& p) const {
    return key + p.period * p.run_keys >= visible.end;
  }

  __device__ __forceinline__ void advance(const DecodeParams& p) {
    if (!ends_split(p)) return void(key += p.period * p.run_keys);
    next_split(p);
    key = first_key(p);
  }

  /// True for the CTA's last split.
  __device__ bool ends_range() const { return position_ + split_cost_ >= end_; }

 private:
  /// Costs count quarters of a run, as a split's number of runs is an average.
  static constexpr unsigned kRunCost = 4;

  /// Moves to the first work tile of `work.sequence`, and returns the cost of all its tiles.
  __device__ __forceinline__ unsigned enter(const DecodeParams& p) {
    work.first_row = 0;
    visible = p.visible(work.sequence);
    const int runs = (max(visible.end - 1, visible.begin) >> p.log2_run_keys) -
                     (visible.begin >> p.log2_run_keys) + 1;
    splits = min(runs, p.period);
    split_cost_ = max((runs * kRunCost + p.period - 1) >> p.log2_period, kRunCost);
    const unsigned row_tiles =
        ceil_div(work.sequence.queries * p.group.divisor(), SplitKv::kTileRows);
    return is_prefill(work.sequence) ? 0 : row_tiles * splits * split_cost_;
  }

  __device__ __forceinline__ void next_split(const DecodeParams& p) {
    position_ += split_cost_;
    if (++split < splits) return;
    split = 0, first_cta = blockIdx.x;
    work.first_row += SplitKv::kTileRows;
    if (work.has_row(p, 0) || position_ >= end_) return;
#pragma unroll 1
    while (work.sequence.index + 1 < p.num_sequences) {
      work.sequence = p.sequence(work.sequence.index + 1);
      if (enter(p) > 0) break;
    }
  }

  /// Under a window the visible runs begin anywhere, so their splits' numbers may wrap around.
  __device__ __forceinline__ int first_key(const DecodeParams& p) const {
    const int first_run = visible.begin >> p.log2_run_keys;
    const int wrapped = max((first_run & (p.period - 1)) + splits - p.period, 0);
    return (first_run + split - wrapped + (split < wrapped ? splits : 0)) << p.log2_run_keys;
  }

  unsigned split_cost_;
  unsigned position_;  ///< The cost of all the splits before this one.
  unsigned end_;       ///< The end of this CTA's range.
};

}  // namespace spotweld::fmha
