// Softmax on the CPU, in three passes over a series of stretches. Along a row they are its
// neighbouring columns, and the lanes' results are merged. Down the columns they are the same
// columns of each row, and each lane is a softmax of its own. Values wait between passes in a
// buffer on the stack, and those past it are computed again.
#include "simd/access.hpp"
#include "simd/masses.hpp"
#include "simd/math.hpp"
#include "simd/parallel.hpp"
#include "softmax/softmax_params.hpp"

namespace spotweld {
namespace {

using namespace simd;

constexpr int kKeptStretches = 256;

struct Stretch {
  Row x, mask, out;
  Columns columns;
};

/// Lanes past the columns are -inf.
template <class T>
SPOTWELD_INLINE Floats load_masked(const Stretch& at) {
  Floats x = load_as<T>(at.x, at.columns);
  if (at.mask && at.mask.dtype == DType::kBool) {
    const Floats keep = load_as<Flag>(at.mask, at.columns);
    x = Floats::from([&](int i) { return keep.part[i] != 0 ? x.part[i] : -kInfinity; });
  } else if (at.mask) {
    x = x + load<T>(at.mask, at.columns);
  }
  return x.first(at.columns.count, -kInfinity);
}

/// `sweep(run)` calls `run(i, stretch)` for each stretch in turn. The next softmax's input is
/// `to_next` bytes past this one's.
template <class T, class Sweep>
__attribute__((flatten)) void softmax_of(const SoftmaxParams& p, std::int64_t to_next,
                                         Sweep sweep) {
  Floats kept[kKeptStretches];
  Floats largest = Floats::all(-kInfinity);
  sweep([&](std::int64_t i, const Stretch& at) {
    const Floats x = load_masked<T>(at);
    if (i < kKeptStretches) kept[i] = x;
    largest = max_or_nan(largest, x);
  });
  const Floats peak = p.down_columns
                          ? lane_by_lane([&](int lane) { return peak_of(largest[lane]); })
                          : Floats::all(peak_of(largest_lane(largest)));

  const MassScale scale = p.scale;
  LaneMasses masses(scale);
  sweep([&](std::int64_t i, const Stretch& at) {
    prefetch<T>(at.x, at.columns, to_next);
    prefetch<T>(at.out, at.columns);
    const Floats e = exponentials(i < kKeptStretches ? kept[i] : load_masked<T>(at), peak);
    if (i < kKeptStretches) kept[i] = e;
    masses.add(e);
  });
  const Floats normalizer =
      p.down_columns
          ? lane_by_lane([&](int lane) { return normalizer_of(masses[lane], peak[lane], scale); })
          : Floats::all(normalizer_of(masses.total(), peak[0], scale));

  sweep([&](std::int64_t i, const Stretch& at) {
    const Floats e = i < kKeptStretches ? kept[i] : exponentials(load_masked<T>(at), peak);
    store<T>(at.out, at.columns, e * normalizer);
  });
}

bool contiguous(const SoftmaxParams& p) {
  return p.x.first.step == 1 && p.mask.first.step == 1 && p.out.first.step == 1;
}

template <class T>
void along_rows(const SoftmaxParams& p) {
  for_each_row(p.grid, [&](const RowIndex& index) {
    softmax_of<T>(p, p.x.stride_bytes[0], [&](auto run) {
      const Stretch row{p.x[index], p.mask[index], p.out[index], {}};
      for_each_stretch(0, p.grid.width, contiguous(p), [&](Columns columns) {
        run(static_cast<std::uint64_t>(columns.first) / kLanes,
            Stretch{row.x, row.mask, row.out, columns});
      });
    });
  });
}

template <class T>
void down_columns(const SoftmaxParams& p) {
  const std::int64_t in_matrix = ceil_div(p.grid.width, kLanes);
  for_each_task(p.matrices() * in_matrix, p.grid.rows * p.grid.width, [&](std::int64_t task) {
    const RowIndex top = p.top_of(task / in_matrix);
    const Columns strip = stretch_at(task % in_matrix * kLanes, p.grid.width);
    softmax_of<T>(p, kLanes * sizeof(typename T::Element), [&](auto run) {
      for_each_stretch(strip.first, strip.first + strip.count, contiguous(p), [&](Columns columns) {
        Stretch at{p.x[top], p.mask[top], p.out[top], columns};
        for (std::int64_t i = 0; i < p.grid.extent[0]; ++i) {
          if (i > 0) {
            at.x.data += p.x.stride_bytes[0];
            at.mask.data += p.mask.stride_bytes[0];
            at.out.data += p.out.stride_bytes[0];
          }
          run(i, at);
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
