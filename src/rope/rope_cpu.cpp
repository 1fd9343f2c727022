// RoPE on the CPU, after an optional RMSNorm. One thread takes a token, and gathers its angles once
// for all of its heads. The arithmetic is FP32, and each output is rounded once.
#include "core/formats.hpp"
#include "core/inverse_root.hpp"
#include "rope/rope_params.hpp"
#include "simd/math.hpp"
#include "simd/parallel.hpp"
#include "simd/row_sum.hpp"

namespace spotweld {
namespace {

using namespace simd;

/// A token's angles, read a chunk of pairs at a time. Pairs beyond the cache are gathered again on
/// each read.
class CachedAngles {
 public:
  struct Chunk {
    Floats cos, sin;
  };

  CachedAngles(const RopeParams& p, TokenCoord token) : source_(p.angles_of(token)) {
    for_each_chunk(p.pairs < kCachedPairs ? p.pairs : kCachedPairs,
                   [&](Columns pairs) { cache_[pairs.first / kLanes] = gather(pairs); });
  }

  SPOTWELD_INLINE Chunk operator[](Columns pairs) const {
    return pairs.first < kCachedPairs ? cache_[pairs.first / kLanes] : gather(pairs);
  }

 private:
  static constexpr int kCachedPairs = 512;

  __attribute__((noinline)) Chunk gather(Columns pairs) const {
    Angle angles[kLanes] = {};
    for (int i = 0; i < pairs.count; ++i) angles[i] = source_[pairs.first + i];
    return {lane_by_lane([&](int i) { return angles[i].cos; }),
            lane_by_lane([&](int i) { return angles[i].sin; })};
  }

  TokenAngles source_;
  Chunk cache_[kCachedPairs / kLanes];
};

__attribute__((noinline)) void store_e4m3(const Row& row, Columns columns, const Floats& values) {
  float lanes[kLanes];
  __builtin_memcpy(lanes, &values, sizeof lanes);
  std::uint8_t codes[kLanes];
#pragma omp simd
  for (int i = 0; i < kLanes; ++i) codes[i] = encode_e4m3(lanes[i]);
  scatter(row, columns, codes);
}

/// Rotates one head, and passes on the columns past the rotary width. `read(columns)` returns the
/// head's values, after the norm if there is one, and `write(columns, values)` stores the results.
template <class Read, class Write>
SPOTWELD_INLINE void rotate_head(const RopeParams& p, const CachedAngles& angles, Read read,
                                 Write write) {
  for_each_chunk(p.pairs, [&](Columns pairs) {
    Columns first = pairs;
    Columns second{pairs.first + p.pairs, pairs.count};
    if (p.interleaved) {
      first = chunk_at(2 * pairs.first, 2 * p.pairs);
      second = chunk_at(first.first + first.count, 2 * p.pairs);
    }
    Floats a = read(first);
    Floats b = read(second);
    const auto [cos, sin] = angles[pairs];
    if (p.interleaved) unzip(a, b);
    rotate(a, b, cos, sin);
    if (p.interleaved) zip(a, b);
    write(first, a);
    write(second, b);
  });
  for_each_chunk(2 * p.pairs, p.head_dim, false, [&](Columns at) { write(at, read(at)); });
}

template <class T>
__attribute__((flatten)) void rotate_token(const RopeParams& p, TokenCoord token) {
  const CachedAngles angles(p, token);
  const auto index = [&](std::int64_t head) {
    return RowIndex{head, token.seq_index, token.batch};
  };
  for (int tensor_index = 0; tensor_index < RopeParams::kV; ++tensor_index) {
    const HeadTensor& tensor = p.tensors[tensor_index];
    const auto inverse_rms = [&](std::int64_t first_head, std::int64_t heads) {
      double squares = 0;
      for (std::int64_t head = first_head; head < first_head + heads; ++head) {
        const Row in = tensor.in[index(head)];
        RowSum sum;
        for_each_chunk(p.head_dim, [&](Columns columns) {
          const Floats x = load_as<T>(in, columns);
          sum.add(columns, x * x);
        });
        squares += sum.total();
      }
      return inverse_root(static_cast<float>(squares) * tensor.inverse_norm_width, p.eps);
    };

    float factor = p.across_heads ? inverse_rms(0, tensor.heads) : 1;
    for (std::int64_t head = 0; head < tensor.heads; ++head) {
      if (tensor.weight && !p.across_heads) factor = inverse_rms(head, 1);
      const Row in = tensor.in[index(head)];
      const std::int64_t first_weight = p.across_heads ? head * p.head_dim : 0;
      const auto read = [&](Columns columns) {
        const Floats x = load_as<T>(in, columns);
        if (!tensor.weight) return x;
        const Floats weight = load<T>(tensor.weight, {first_weight + columns.first, columns.count});
        return x * Floats::all(factor) * (weight + Floats::all(p.weight_offset));
      };
      const Row out = tensor.out[index(head)];
      rotate_head(p, angles, read, [&](Columns columns, const Floats& y) {
        if (p.to_e4m3) return store_e4m3(out, columns, y * Floats::all(tensor.multiplier));
        store<T>(out, columns, y);
      });
    }
  }
  const HeadTensor& v = p.tensors[RopeParams::kV];
  for (std::int64_t head = 0; head < v.heads; ++head) {
    const Row in = v.in[index(head)];
    const Row out = v.out[index(head)];
    if (p.to_e4m3) {
      for_each_chunk(p.head_dim, [&](Columns at) {
        store_e4m3(out, at, load_as<T>(in, at) * Floats::all(v.multiplier));
      });
    } else {
      copy_columns<T>(in, out, p.head_dim);
    }
  }
}

}  // namespace

template <>
void rope_cpu<kThisIsa>(const RopeParams& p) {
  const std::int64_t heads = p.tensors[0].heads + p.tensors[1].heads;
  with_dtype(p.tensors[0].in.first.dtype, [&]<class T> {
    for_each_task(p.tokens, p.tokens * heads * p.head_dim,
                  [&](std::int64_t token) { rotate_token<T>(p, p.token(token)); });
  });
}

}  // namespace spotweld
