// What the CPU's prefill and decode kernels share: the queries of a task, the way to their keys,
// and the steps of the softmax.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/attention_params.hpp"
#include "gemm/cpu/scaled_operand_cpu.hpp"
#include "simd/access.hpp"
#include "simd/math.hpp"
#include "simd/parallel.hpp"

namespace spotweld::fmha {
inline namespace SPOTWELD_ISA {

using namespace simd;

inline constexpr int kMaxChunks = kMaxHeadDim / kLanes;

inline int smaller(std::int64_t a, int b) { return a < b ? static_cast<int>(a) : b; }
inline int larger(int a, int b) { return a > b ? a : b; }
inline int chunks_of(int width) { return ceil_div(width, kLanes); }

/// The keys of `range` that are among the `count` from `first` on.
inline KeyRange overlap(KeyRange range, int first, int count) {
  return {larger(range.begin, first), smaller(range.end, first + count)};
}

/// Calls `run.operator()<kSize>(first)` for groups of kMax of the `count` items, and then for one
/// smaller group of the rest.
template <int kMax, class Run>
SPOTWELD_INLINE void for_each_group(int count, Run run, int first = 0) {
  for (; first + kMax <= count; first += kMax) run.template operator()<kMax>(first);
  if constexpr (kMax > 1) for_each_group<kMax - 1>(count, run, first);
}

/// The keys or the values. The kernels read a row of them as whole, contiguous chunks of a type T.
struct KvOperand {
  Row layout;
  int width;

  /// Calls `run.operator()<T>()`. E4M3 is read as float16, which is too small by factor().
  template <class Run>
  SPOTWELD_INLINE void with_type(Run run) const {
    with_dtype(is_e4m3() ? DType::kFloat16 : layout.dtype, run);
  }
  float factor() const { return is_e4m3() ? float16_factor(DType::kFloat8E4M3) : 1; }

  bool needs_staging() const { return is_e4m3() || layout.step != 1 || width % kLanes != 0; }

  /// Copies the row at `address` to `staging`, and pads it with zeros.
  template <class T>
  __attribute__((noinline)) const std::byte* stage(const std::byte* address, void* staging) const {
    auto* target = static_cast<typename T::Element*>(staging);
    __builtin_memset(target + (chunks_of(width) - 1) * kLanes, 0, kLanes * sizeof *target);
    const auto copy = [&](const auto* source, auto convert) {
      const std::int64_t step = layout.step;
      const int count = width;
      if (step == 1) {
#pragma omp simd
        for (int i = 0; i < count; ++i) target[i] = convert(source[i]);
      } else {
        for (int i = 0; i < count; ++i) target[i] = convert(source[i * step]);
      }
    };
    if (std::is_same_v<T, Float16> && is_e4m3()) {
      copy(reinterpret_cast<const std::uint8_t*>(address),
           [](std::uint8_t code) { return as_float16<DType::kFloat8E4M3>(code); });
    } else {
      copy(reinterpret_cast<const typename T::Element*>(address), [](auto same) { return same; });
    }
    return static_cast<const std::byte*>(staging);
  }

 private:
  bool is_e4m3() const { return layout.dtype == DType::kFloat8E4M3; }
};

/// Consecutive rows of one sequence and KV head. A row is one head of one query. The heads that
/// share the KV head are adjacent, so a key is read once for all of them.
class QueryTile {
 public:
  QueryTile(const Params& p, const Sequence& sequence, int kv_head, Span rows)
      : p_(p), sequence_(sequence), kv_head_(kv_head), rows_(rows), scale_(p.score_scale(kv_head)) {
    (p.softcap == 0 ? scale_.log2 : scale_.before_tanh) *= keys().factor();
  }

  int rows() const { return rows_.count; }
  KvOperand keys() const { return {p_.kv.k.first, p_.qk_dim}; }
  KvOperand values() const { return {p_.kv.v.first, p_.v_dim}; }

  /// The keys that at least one of the rows from `first` to `last`, inclusive, can see.
  KeyRange visible(int first, int last) const {
    return p_.visible(sequence_, query_of(first), query_of(last));
  }
  KeyRange visible(int row) const { return visible(row, row); }
  KeyRange visible() const { return visible(0, rows() - 1); }
  KeyRange visible_to_sequence() const { return p_.visible(sequence_); }

  /// Writes the address of each key in `range` to `keys`, and that of its value to `values`.
  void locate(KeyRange range, const std::byte** keys, const std::byte** values) const {
    const std::int64_t k_stride = p_.kv.k.stride_bytes[1], v_stride = p_.kv.v.stride_bytes[1];
    for (int key = range.begin, count = 0; key < range.end; key += count) {
      RowIndex where{kv_head_, sequence_.first_key + key, sequence_.index};
      count = range.end - key;
      if (p_.block_table) {
        const auto [page, place] = p_.kv.page_size(key);
        where = {kv_head_, place, p_.block_table[sequence_.index].index_at(page)};
        count = smaller(p_.kv.page_size.divisor() - place, count);
      }
      const std::byte *k = p_.kv.k[where].data, *v = p_.kv.v[where].data;
      for (int i = 0; i < count; ++i) *keys++ = k + i * k_stride, *values++ = v + i * v_stride;
    }
  }

  /// Converts a row's query to FP32, and pads it with zeros. Chunk `i` goes to `chunks[i * step]`.
  __attribute__((noinline)) void load_query(int row, Floats* chunks, int step) const {
    const Row query = p_.q[index_of(row)];
    with_dtype(query.dtype, [&]<class T> {
      for_each_chunk(p_.qk_dim,
                     [&](Columns at) { chunks[at.first / kLanes * step] = load_as<T>(query, at); });
    });
  }

  /// Applies the softcap, if there is one, to `count` vectors of products q . k.
  void cap(Floats* scores, int count) const {
    if (p_.softcap == 0) return;
    for (int i = 0; i < count; ++i) scores[i] = tanh(scores[i] * Floats::all(scale_.before_tanh));
  }

  /// Replaces a score with -inf in each lane whose `key` is not from `begin` up to `end`.
  SPOTWELD_INLINE static Floats mask(const Floats& scores, const Floats& key, const Floats& begin,
                                     const Floats& end) {
    return Floats::from([&](int i) {
      const auto is_visible = (key.part[i] >= begin.part[i]) & (key.part[i] < end.part[i]);
      return is_visible ? scores.part[i] : -kInfinity;
    });
  }

  /// The weight of a score. The scale comes after the subtraction, so that its rounding error does
  /// not grow with the size of the scores.
  SPOTWELD_INLINE Floats weight(const Floats& score, const Floats& max) const {
    return exp2((score - max) * Floats::all(scale_.log2));
  }
  SPOTWELD_INLINE float weight(float score, float max) const {
    return weight(Floats::all(score), Floats::all(max))[0];
  }

  /// Writes the output and the LSE of a row. Chunk `i` of its accumulator is `acc[i * step]`.
  __attribute__((noinline)) void finish(int row, float max, float sum, const Floats* acc,
                                        int step) const {
    const RowIndex index = index_of(row);
    const RowStats stats{sum == 0 ? kNoMax : max * scale_.log2, sum};
    const float factor = p_.finish_row(index, stats, true) * values().factor();
    const Row out = p_.out[index];
    with_dtype(out.dtype, [&]<class T> {
      for_each_chunk(p_.v_dim, [&](Columns at) {
        // A masked key can turn an accumulator of -0 into 0. Adding 0 does the same without one.
        const Floats chunk = acc[at.first / kLanes * step] * Floats::all(factor) + Floats::all(0);
        store<T>(out, at, factor == 0 ? Floats::all(0) : chunk);
      });
    });
  }

 private:
  int query_of(int row) const { return static_cast<int>(p_.group(rows_.first + row).quotient); }

  RowIndex index_of(int row) const {
    const auto [query, head] = p_.group(rows_.first + row);
    return {kv_head_ * p_.group.divisor() + head, sequence_.first_query + query, sequence_.index};
  }

  const Params& p_;
  Sequence sequence_;
  int kv_head_;
  Span rows_;
  ScoreScale scale_;
};

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::fmha
