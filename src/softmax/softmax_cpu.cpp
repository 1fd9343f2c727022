// Softmax on the CPU, in the three passes of softmax_math.hpp over a sequence of SIMD chunks.
//
// Along a row, the chunks are successive columns, and the lanes' results are reduced together. Down
// the columns, the chunks are the same columns of successive rows, and each lane is a softmax of
// its own. Values are cached on the stack between passes, and those beyond the cache are
// recomputed.
#include "simd/access.hpp"
#include "simd/fixed_point.hpp"
#include "simd/math.hpp"
#include "simd/parallel.hpp"
#include "softmax/softmax_params.hpp"

namespace spotweld {
namespace {

using namespace simd;

constexpr int kCachedChunks = 256;

struct Chunk {
  Row x, mask, out;
  Columns columns;
};

/// Loads a chunk and applies its mask. Lanes past the chunk's columns are -inf.
template <class T>
SPOTWELD_INLINE Floats load_masked(const Chunk& chunk) {
  Floats x = load_as<T>(chunk.x, chunk.columns);
  if (chunk.mask && chunk.mask.dtype == DType::kBool) {
    const Floats keep = load_as<Flag>(chunk.mask, chunk.columns);
    x = Floats::from([&](int i) { return keep.part[i] != 0 ? x.part[i] : -kInfinity; });
  } else if (chunk.mask) {
    x = x + load<T>(chunk.mask, chunk.columns);
  }
  return x.first(chunk.columns.count, -kInfinity);
}

/// `sweep(run)` calls `run(i, chunk)` for each chunk in order. The input of the next softmax is
/// `next_offset` bytes after this one's, and is prefetched.
template <class T, class Sweep>
__attribute__((flatten)) void softmax_of(const SoftmaxParams& p, std::int64_t next_offset,
                                         Sweep sweep) {
  Floats cache[kCachedChunks];
  Floats lane_max = Floats::all(-kInfinity);
  sweep([&](std::int64_t i, const Chunk& chunk) {
    const Floats x = load_masked<T>(chunk);
    if (i < kCachedChunks) cache[i] = x;
    lane_max = max_or_nan(lane_max, x);
  });
  const Floats row_max = p.down_columns
                             ? lane_by_lane([&](int lane) { return safe_max(lane_max[lane]); })
                             : Floats::all(safe_max(largest_lane(lane_max)));

  const FixedPointScale scale = p.scale;
  FixedPointSums sums(scale);
  sweep([&](std::int64_t i, const Chunk& chunk) {
    prefetch<T>(chunk.x, chunk.columns, next_offset);
    prefetch<T>(chunk.out, chunk.columns);
    const Floats e = exponentials(i < kCachedChunks ? cache[i] : load_masked<T>(chunk), row_max);
    if (i < kCachedChunks) cache[i] = e;
    sums.add(e);
  });
  const Floats inverse_sum =
      p.down_columns
          ? lane_by_lane([&](int lane) { return inverse_sum_of(sums[lane], row_max[lane], scale); })
          : Floats::all(inverse_sum_of(sums.total(), row_max[0], scale));

  sweep([&](std::int64_t i, const Chunk& chunk) {
    const Floats e = i < kCachedChunks ? cache[i] : exponentials(load_masked<T>(chunk), row_max);
    store<T>(chunk.out, chunk.columns, e * inverse_sum);
  });
}

bool contiguous(const SoftmaxParams& p) {
  return p.x.first.step == 1 && p.mask.first.step == 1 && p.out.first.step == 1;
}

template <class T>
void along_rows(const SoftmaxParams& p) {
  for_each_row(p.grid, [&](const RowIndex& index) {
    softmax_of<T>(p, p.x.stride_bytes[0], [&](auto run) {
      const Chunk row{p.x[index], p.mask[index], p.out[index], {}};
      for_each_chunk(0, p.grid.width, contiguous(p), [&](Columns columns) {
        run(static_cast<std::uint64_t>(columns.first) / kLanes,
            Chunk{row.x, row.mask, row.out, columns});
      });
    });
  });
}

template <class T>
void down_columns(const SoftmaxParams& p) {
  const std::int64_t tiles = ceil_div(p.grid.width, kLanes);  // Column tiles per matrix.
  for_each_task(p.matrices() * tiles, p.grid.rows * p.grid.width, [&](std::int64_t task) {
    const RowIndex top = p.first_row_of(task / tiles);
    const Columns tile = chunk_at(task % tiles * kLanes, p.grid.width);
    softmax_of<T>(p, kLanes * sizeof(typename T::Element), [&](auto run) {
      for_each_chunk(tile.first, tile.first + tile.count, contiguous(p), [&](Columns columns) {
        Chunk chunk{p.x[top], p.mask[top], p.out[top], columns};
        for (std::int64_t i = 0; i < p.grid.extent[0]; ++i) {
          if (i > 0) {
            chunk.x.data += p.x.stride_bytes[0];
            chunk.mask.data += p.mask.stride_bytes[0];
            chunk.out.data += p.out.stride_bytes[0];
          }
          run(i, chunk);
        }
      });
    });
  });
}

}  // namespace

template <>
void softmax_cpu<kThisIsa>(const SoftmaxParams& p) {
  with_dtype(p.x.first.dtype,
             [&]<class T> { p.down_columns ? down_columns<T>(p) : along_rows<T>(p); });
}

}  // namespace spotweld
