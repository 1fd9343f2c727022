// What attention() and paged_attention() hand to their kernels, with the rules that all the kernels
// share: where a sequence is, which keys a query sees, and how a row of the softmax is finished.
//
// Batched, packed and paged keys are all rows indexed by {KV head, token, outer}. The outer index
// is the sequence in a batched tensor and the page in a cache. A packed tensor has an outer stride
// of 0.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/elements.hpp"
#include "core/matrix.hpp"
#include "kv_cache/kv_cache.hpp"
#include "simd/isa.hpp"
#include "spotweld/attention.hpp"

namespace spotweld::fmha {

inline constexpr int kMaxHeadDim = 512;
/// Token counts are below this, so a position plus a window fits an int. As a window it is no
/// limit.
inline constexpr int kTokenLimit = 1 << 30;
/// The row max of a row that has seen no key. It is finite, so that subtracting it gives no NaN.
inline constexpr float kNoMax = -0x1.FFFFFEp127F;

/// The tokens of one sequence. Kernels count its queries and keys from its own first ones.
struct Sequence {
  int index = 0;
  int first_query = 0, queries = 0;
  int first_key = 0, keys = 0;

  bool operator==(const Sequence&) const = default;
};

/// A sequence's own number of queries picks its kernel, so the rest of the batch cannot.
SPOTWELD_INLINE bool is_prefill(const Sequence& s) { return s.queries > kMaxDecodeQueries; }

/// The keys from `begin` up to `end`. If there are none, `end` may be less than `begin`.
struct KeyRange {
  int begin, end;

  SPOTWELD_INLINE bool contains(int key) const { return key >= begin && key < end; }
  SPOTWELD_INLINE bool covers(int first, int count) const {
    return first >= begin && first + count <= end;
  }
};

/// The state of a row's softmax over some of its keys. The max is of the scaled scores, in units of
/// log2, and the sum is of 2^(score - max).
struct alignas(8) RowStats {
  float max = kNoMax;
  float sum = 0;
};

/// How q . k becomes an exponent of 2: it is multiplied by `log2`. With a softcap, it is first
/// replaced by the tanh of its product with `before_tanh`.
struct ScoreScale {
  float before_tanh, log2;
};

struct Params {
  Rows q, out, lse;  ///< Indexed by {head, token, sequence}. A row of `lse` is one float.
  KvPages kv;        ///< Without a block table, each sequence counts as one page.
  Matrix block_table;
  Row cu_seqlens_q, cu_seqlens_k, key_lengths, key_starts, sinks;

  /// With packed queries, this counts one more sequence than the caller gave. It has no keys, and
  /// holds the queries after the last offset, which therefore get zeros.
  int num_sequences = 0;
  /// The size of the token dimension of q, and that of k or the capacity of the block table.
  int max_queries = 0, max_keys = 0;
  int kv_heads = 0, qk_dim = 0, v_dim = 0;
  FastDivmod group;  ///< The number of query heads for each KV head.
  int window_left = kTokenLimit, window_right = kTokenLimit;  ///< Causal is a right window of 0.
  float scale = 1, softcap = 0;                               ///< A softcap of 0 is none.
  float scale_over_softcap = 0;
  FaultSink faults;

  SPOTWELD_INLINE int heads() const { return kv_heads * static_cast<int>(group.divisor()); }

  /// Reads where a sequence is. A value out of range is clamped into range, and reported if
  /// kReports. Kernels report through report_faults() alone, which keeps that code out of their hot
  /// paths.
  template <bool kReports = false>
  SPOTWELD_INLINE Sequence sequence(int index) const {
    Sequence s{index, 0, max_queries, 0, max_keys};
    if (cu_seqlens_q) {
      const bool is_padding = index == num_sequences - 1;
      read_offsets<kReports>(cu_seqlens_q, Fault::kQueryOffset, index, is_padding, s.first_query,
                             s.queries);
      if (is_padding) return {index, s.first_query, s.queries, max_keys, 0};
    }
    if (cu_seqlens_k) {
      read_offsets<kReports>(cu_seqlens_k, Fault::kKeyOffset, index, false, s.first_key, s.keys);
    }
    if (key_lengths) {
      const Fault::Kind kind = block_table ? Fault::kSeqLen : Fault::kKeyLength;
      s.keys = clamped<kReports>(kind, key_lengths.index_at(index), 0, s.keys);
    }
    if (key_starts) {
      const int start = clamped<kReports>(Fault::kKeyStart, key_starts.index_at(index), 0, s.keys);
      s.first_key += start, s.keys -= start;
    }
    return s;
  }

  /// Reports a bad offset, length or cache scale. Each of `workers` threads checks its share.
  SPOTWELD_INLINE void report_faults(int worker, int workers) const {
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int i = worker; i < std::max(num_sequences, kv_heads); i += workers) {
      if (i < num_sequences) sequence</*kReports=*/true>(i);
      if (i >= kv_heads) continue;
      const Fault fault = HeadScales::fault_of(kv.k_scale[i], i);
      faults.report(fault ? fault : HeadScales::fault_of(kv.v_scale[i], i));
    }
  }

  /// The keys that at least one of the queries from `first` to `last`, inclusive, can see.
  SPOTWELD_INLINE KeyRange visible(const Sequence& s, int first, int last) const {
    const int shift = s.keys - s.queries;
    return {std::max(first + shift - window_left, 0),
            std::min(last + shift + window_right + 1, s.keys)};
  }

  /// The keys that some query of the sequence can see. No other key, value or page id may be used.
  SPOTWELD_INLINE KeyRange visible(const Sequence& s) const { return visible(s, 0, s.queries - 1); }

  SPOTWELD_INLINE ScoreScale score_scale(int kv_head) const {
    const float k_scale = kv.k_scale[kv_head];
    if (softcap == 0) return {0, scale * k_scale * kLog2E};
    return {scale_over_softcap * k_scale, softcap * kLog2E};
  }

  /// Finishes the softmax of a row that has seen all its keys. It adds the head's sink, and writes
  /// the LSE if `writes_lse`. The result is the factor that turns the row's accumulator into its
  /// output. If that is 0, the output is 0 even where the accumulator is NaN.
  SPOTWELD_INLINE float finish_row(const RowIndex& row, RowStats stats, bool writes_lse) const {
    constexpr float kLn2 = 0.693147181F;
    const auto head = static_cast<std::uint32_t>(row.along[0]);
    float factor = stats.sum == 0 ? 0 : kv.v_scale[group(head).quotient];
    if (sinks) {
      const float sink = value_at(sinks, head) * kLog2E, max = fmaxf(stats.max, sink);
      const float correction = exp2f(stats.max - max);
      stats = {max, stats.sum * correction + exp2f(sink - max)};
      factor *= correction;
    }
    if (lse && writes_lse) {
      *lse[row].as<float>() = stats.sum == 0 ? -kInfinity : (stats.max + log2f(stats.sum)) * kLn2;
    }
#ifdef __CUDA_ARCH__
    // An exact division is a function call, which would cost the kernel its uniform registers.
    return stats.sum == 0 ? 0 : __fdividef(factor, stats.sum);
#else
    return stats.sum == 0 ? 0 : factor / stats.sum;
#endif
  }

 private:
  template <bool kReports>
  SPOTWELD_INLINE int clamped(Fault::Kind kind, std::int64_t value, int low, int high) const {
    const int result = value < low ? low : value > high ? high : static_cast<int>(value);
    if (kReports && result != value)
      faults.report({kind, 0, static_cast<std::uint32_t>(high), value});
    return result;
  }

  /// Narrows the `count` tokens of a packed tensor to those of one sequence, or to those after the
  /// last offset.
  template <bool kReports>
  SPOTWELD_INLINE void read_offsets(const Row& offsets, Fault::Kind kind, int index,
                                    bool is_padding, int& first, int& count) const {
    const std::int64_t begin = offsets.index_at(index);
    const std::int64_t end = is_padding ? count : offsets.index_at(index + 1);
    if (kReports && index == 0 && begin != 0)
      faults.report({kind, 0, static_cast<std::uint32_t>(count), begin});
    first = index == 0 ? 0 : clamped<kReports>(kind, begin, 0, count);
    count = clamped<kReports>(kind, end, first, count) - first;
  }
};

template <simd::Isa>
void attention_cpu(const Params& p);

}  // namespace spotweld::fmha
