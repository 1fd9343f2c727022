// A work tile, the unit of work of the tensor-core attention kernels: some rows of one sequence and
// one KV head. The rows run through the query heads that share the KV head, and then through the
// queries. This is known as packing GQA, and it lets one tile of keys serve all those heads.
#pragma once

#include "attention/attention_kernels.hpp"
#include "gpu/fragment.cuh"

namespace spotweld::fmha {

using gpu::Floats;

/// Rounds two values to float16 or bfloat16, with `first` in the low half.
__device__ __forceinline__ unsigned to_half_pair(DType dtype, float first, float second) {
  const Floats<8> values{first, second};
  return dtype == DType::kFloat16 ? gpu::Pack<__half>::narrow(values).bits.x
                                  : gpu::Pack<__nv_bfloat16>::narrow(values).bits.x;
}

/// Which of a tile's scores each of a lane's two rows keeps, with a bit for each of its N / 2
/// scores.
template <int N>
struct ScoreMask {
  using Bits = std::conditional_t<(N > 64), std::uint64_t, std::uint32_t>;
  Bits rows[2];

  /// The bits of the scores before `column`, which is counted from the lane's first. Score j of a
  /// row is in column j / 2 * 8 + j % 2 (gpu/mma.cuh).
  __device__ __forceinline__ static Bits before(int column) {
    column = max(column, 0);
    const int count = column / 8 * 2 + min(column % 8, 2);
    return count >= N / 2 ? ~Bits{0} : (Bits{1} << count) - 1;
  }

  /// Sets the other scores to -inf.
  __device__ __forceinline__ void apply(Floats<N>& scores) const {
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const int half = j / (N / 2), bit = j % (N / 2);
      float& score = scores.data[bit / 2 * 4 + 2 * half + bit % 2];
      score =
          static_cast<unsigned>(rows[half] >> bit / 32 * 32) & 1U << bit % 32 ? score : -kInfinity;
    }
  }
};

/// Where a lane's two rows go in the output, and their factors from Params::finish_row().
struct OutputRows {
  std::byte* rows[2];  ///< Null for a row that the work tile lacks.
  Floats<2> factors;

  /// Normalizes and writes the first `width` columns. If kInterleaved, the accumulator alternates
  /// between 8 even columns and the 8 odd ones among them. The whole warp must call this.
  template <bool kInterleaved = false, int N>
  __device__ __forceinline__ void store(DType dtype, int width, Floats<N>& acc) const {
    if (__any_sync(gpu::kFullMask, factors[0] == 0 || factors[1] == 0)) [[unlikely]] {
      acc = acc.from([&](int i) { return factors[gpu::row_of(i)] == 0 ? 0 : acc[i]; });
    }
    const unsigned quad_lane = gpu::lane_id() % 4;
    const bool is_odd = quad_lane % 2;
    const int first_column = kInterleaved ? 4 * quad_lane : is_odd * 8 + quad_lane / 2 * 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int columns = rows[half] != nullptr ? width - first_column : 0;
      auto* out = static_cast<uint2*>(gpu::materialize(rows[half] + 2 * first_column));
#pragma unroll
      for (int column = 0; column < 2 * N; column += 16) {
        const auto pair = [&](int first, int second) {
          const int i = column / 2 + 2 * half;
          return to_half_pair(dtype, acc[i + first] * factors[half],
                              acc[i + second] * factors[half]);
        };
        uint2 four = kInterleaved ? uint2{pair(0, 4), pair(1, 5)} : uint2{pair(0, 1), pair(4, 5)};
        if constexpr (!kInterleaved) {
          // Neighbouring lanes trade a pair, so that four lanes write a whole 32-byte sector.
          const unsigned traded = __shfl_xor_sync(gpu::kFullMask, is_odd ? four.x : four.y, 1);
          four = is_odd ? uint2{traded, four.y} : uint2{four.x, traded};
        }
        if (column < columns) __stwb(out + column / 4, four);
      }
    }
  }
};

struct WorkTile {
  Sequence sequence;
  int kv_head = 0;
  int first_row = 0;

  /// False when there is no more work.
  __device__ explicit operator bool() const { return sequence.queries > 0; }

  /// The methods below count rows from the tile's first. The last tile may lack some.
  __device__ __forceinline__ bool has_row(const Params& p, int row) const {
    return first_row + row < sequence.queries * p.group.divisor();
  }

  /// Where a row is in q, out and lse.
  __device__ __forceinline__ RowIndex locate(const Params& p, int row) const {
    const auto [query, head] = p.group(first_row + row);
    return {kv_head * p.group.divisor() + head, sequence.first_query + query, sequence.index};
  }

  /// The address of a row in a tensor that is indexed like q, or null if the tile lacks the row.
  __device__ __forceinline__ std::byte* address(const Params& p, const Rows& rows, int row) const {
    return has_row(p, row) ? rows[locate(p, row)].data : nullptr;
  }

  /// The keys that at least one of the first `rows` rows sees, and those that all of them see.
  __device__ __forceinline__ KeyRange seen_by_any(const Params& p, int rows) const {
    return p.visible(sequence, query_of(p, 0), query_of(p, rows - 1));
  }
  __device__ __forceinline__ KeyRange seen_by_all(const Params& p, int rows) const {
    return p.visible(sequence, query_of(p, rows - 1), query_of(p, 0));
  }

  /// The mask of the warp's scores that begin at `row` and `key`.
  template <int N>
  __device__ __forceinline__ ScoreMask<N> mask(const Params& p, int row, int key) const {
    const int lane_key = key + 2 * static_cast<int>(gpu::lane_id() % 4);
    const auto bits = [&](int half) {
      const int query = query_of(p, row + gpu::lane_id() / 4 + 8 * half);
      const KeyRange seen = p.visible(sequence, query, query);
      return ScoreMask<N>::before(seen.end - lane_key) &
             ~ScoreMask<N>::before(seen.begin - lane_key);
    };
    return {bits(0), bits(1)};
  }

  /// Applies that mask unless the keys are all `unmasked`, which is seen_by_all().
  template <int N>
  __device__ __forceinline__ void apply_mask(const Params& p, Floats<N>& scores, int row, int key,
                                             KeyRange unmasked) const {
    if (!unmasked.covers(key, 2 * N)) [[unlikely]]
      mask<N>(p, row, key).apply(scores);
  }

  /// Finishes the softmax of the warp's 16 rows from `row` on, and writes their LSEs. `stats(half)`
  /// gives those of the lane's row 0 or 1.
  template <class Stats>
  __device__ __forceinline__ OutputRows finish(const Params& p, int row, Stats stats) const {
    const RowStats both[] = {stats(0), stats(1)};
    // Two lanes of a quad take each row, and then trade their results.
    const unsigned half = gpu::lane_id() % 2;
    const int my_row = row + gpu::lane_id() / 4 + 8 * half;
    const RowIndex where = locate(p, my_row);
    const bool exists = has_row(p, my_row);
    const float factor =
        exists ? p.finish_row(where, half == 0 ? both[0] : both[1], gpu::lane_id() % 4 < 2) : 1;
    const auto address = reinterpret_cast<std::uintptr_t>(exists ? p.out[where].data : nullptr);
    const auto of_row = [](auto value, int half) {
      return __shfl_sync(gpu::kFullMask, value, half, 4);
    };
    return {{reinterpret_cast<std::byte*>(of_row(address, 0)),
             reinterpret_cast<std::byte*>(of_row(address, 1))},
            {of_row(factor, 0), of_row(factor, 1)}};
  }

 private:
  /// A row that the tile lacks counts as the last query, so that it needs no mask of its own.
  __device__ __forceinline__ int query_of(const Params& p, int row) const {
    return min(static_cast<int>(p.group(first_row + row).quotient), sequence.queries - 1);
  }
};

}  // namespace spotweld::fmha
