// The three ways in which a thread of softmax_rows.cu holds its packs of a row between the passes.
//
// The kernel constructs one of them before pdl_wait(), and afterwards calls:
//
//   load()                        Loads the thread's packs.
//   thread_max()                  Returns their maximum.
//   thread_sum(row_max)           Returns the fixed-point sum of their exponentials.
//   store(row_max, inverse_sum)   Writes their results.
//
// kRegisters is the kernel's register limit, and Int is the type of its indices.
#pragma once

#include <cstdint>

#include "gpu/fixed_point.cuh"
#include "gpu/rows/prefetch.cuh"
#include "softmax/mask.cuh"
#include "softmax/softmax_params.hpp"

namespace spotweld::gpu {

struct SoftmaxRowParams {
  SoftmaxParams softmax;
  PrefetchPlan prefetch;
};

/// Holds the masked values in FP32 registers, and overwrites them with their exponentials. This
/// takes the fewest instructions.
template <class T, int kPacks, template <class> class Where>
class Fp32Row {
 public:
  using Int = typename Where<T>::Int;
  static constexpr int kValues = kPacks * kPackSize<T>;
  static constexpr int kRegisters =
      24 + kValues + (kPacks >= 4 ? 2 * kPacks : 0) + (sizeof(Int) == 8 ? 24 : 0);

  __device__ __forceinline__ Fp32Row(const SoftmaxRowParams& params, const RowIndexOf<Int>& index)
      : params_(params),
        index_(index),
        in_(assume_present(assume_dtype<T>(params.softmax.x[index]))),
        out_(params.softmax.out[index]),
        fragment_(blockIdx.y, params.softmax.grid.width, Where<T>::skew_of(out_)) {
    if (params.prefetch.in_first_wave()) prefetch_l2(in_, fragment_);
  }

  __device__ __forceinline__ void load() {
    const SoftmaxParams& p = params_.softmax;
    FetchedPacks<T, kPacks> fetched;
    fetch(fetched, in_, fragment_);
    if (params_.prefetch.looks_ahead()) params_.prefetch.request_ahead(in_, p.x, fragment_);
    values_ = masked(fetched, p.mask ? p.mask[index_] : Row{}, fragment_);
  }

  __device__ __forceinline__ float thread_max() const { return values_.largest(); }

  __device__ __forceinline__ std::uint64_t thread_sum(float row_max) {
    values_ = exponentials(values_, values_.all(row_max));
    return fixed_point_sum(values_, params_.softmax.scale);
  }

  __device__ __forceinline__ void store(float, float inverse_sum) const {
    fragment_.for_each(values_ * values_.all(inverse_sum), [&](auto where, const Values<T>& y) {
      store_pack(out_, where, Pack<T>::narrow(y));
    });
  }

 private:
  const SoftmaxRowParams& params_;
  RowIndexOf<Int> index_;
  Row in_, out_;
  RowFragment<T, kPacks, Where> fragment_;
  Floats<kValues> values_;
};

/// Holds the packs in registers in the input dtype, and computes the exponentials twice. An SM then
/// holds twice as much of a 16-bit row, which hides the latency of a cluster's two reductions. It
/// does not support a mask.
///
/// The row may be misaligned if the output has the same misalignment. The elements before the first
/// aligned pack (the head) and after the last (the tail) go to the team's first threads, which take
/// at most one of each.
template <class T, int kPacks>
class PackedRow {
 public:
  using Int = std::uint32_t;
  static constexpr int kRegisters = 32 + 4 * kPacks;

  __device__ __forceinline__ PackedRow(const SoftmaxRowParams& params, const CompactRowIndex& index)
      : params_(params),
        in_(assume_present(assume_dtype<T>(params.softmax.x[index]))),
        out_(params.softmax.out[index]),
        head_(-AnyPackCoord<T>::skew_of(out_) & (kPackSize<T> - 1)),
        tail_((static_cast<Int>(params.softmax.grid.width) - head_) % kPackSize<T>),
        fragment_(blockIdx.y, static_cast<Int>(params.softmax.grid.width) - head_ - tail_) {
    in_.data += head_ * sizeof(T);
    out_.data += head_ * sizeof(T);
    if (params.prefetch.in_first_wave()) prefetch_l2(in_, fragment_);
  }

  __device__ __forceinline__ void load() {
    fetch(fetched_, in_, fragment_);
    for_each_edge([&](int edge, int column) { edges_.data[edge] = in_.as<T>()[column]; });
    if (params_.prefetch.looks_ahead())
      params_.prefetch.request_ahead(in_, params_.softmax.x, fragment_);
  }

  __device__ __forceinline__ float thread_max() const {
    float result = edges_.largest();
    for_each_pack([&](auto, const Pack<T>& pack) { result = max_or_nan(result, pack.largest()); });
    return result;
  }

  __device__ __forceinline__ std::uint64_t thread_sum(float row_max) {
    const FixedPointScale& scale = params_.softmax.scale;
    edges_ = exponentials(edges_, edges_.all(row_max));
    std::uint64_t result = fixed_point_sum(edges_, scale);
    for_each_pack([&](auto, const Pack<T>& pack) {
      result += fixed_point_sum(exponentials(pack.widen(), Values<T>::all(row_max)), scale);
    });
    return result;
  }

  __device__ __forceinline__ void store(float row_max, float inverse_sum) const {
    // The shuffle returns the same value, but hides that from ptxas. It would otherwise reuse the
    // exponentials of thread_sum(), and spill to keep them.
    const auto opaque_max = Values<T>::all(__shfl_sync(kFullMask, row_max, lane_in_warp()));
    for_each_pack([&](auto where, const Pack<T>& pack) {
      const Values<T> y = exponentials(pack.widen(), opaque_max) * Values<T>::all(inverse_sum);
      store_pack(out_, where, Pack<T>::narrow(y));
    });
    for_each_edge([&](int edge, int column) { out_.as<T>()[column] = edges_[edge] * inverse_sum; });
  }

 private:
  __device__ static int lane_in_warp() {
    return (threadIdx.y * blockDim.x + threadIdx.x) % kWarpSize;
  }

  template <class Run>
  __device__ __forceinline__ void for_each_pack(Run run) const {
    fragment_.for_each([&](const AlignedPackCoord<T>& where) {
      if (where.inside) run(where, fetched_.packs[where.index]);
    });
  }

  /// Calls `run(0, column)` for this thread's head element and `run(1, column)` for its tail
  /// element, if it has them. Columns are relative to the first aligned pack.
  template <class Run>
  __device__ __forceinline__ void for_each_edge(Run run) const {
    const int thread = blockIdx.y == 0 ? threadIdx.x : kPackSize<T>;
    if (thread < head_) run(0, -1 - thread);
    if (thread < tail_) run(1, static_cast<int>(fragment_.width) + thread);
  }

  const SoftmaxRowParams& params_;
  Row in_, out_;
  int head_, tail_;
  RowFragment<T, kPacks> fragment_;
  FetchedPacks<T, kPacks> fetched_;
  Floats<2> edges_ = Floats<2>::all(-kInfinity);
};

/// Holds nothing, and reads the row from global memory in every pass. It serves rows that are too
/// wide for a team's registers.
template <class T>
class StreamedRow {
 public:
  using Int = std::int64_t;
  static constexpr int kRegisters = RowTeam::kMaxRegisters;

  __device__ __forceinline__ StreamedRow(const SoftmaxRowParams& params, const RowIndex& index)
      : params_(params),
        in_(params.softmax.x[index]),
        mask_(params.softmax.mask[index]),
        out_(params.softmax.out[index]) {}

  __device__ void load() const {}

  __device__ __forceinline__ float thread_max() const {
    float result = -kInfinity;
    for_each_pack([&](auto, const Values<T>& x) { result = max_or_nan(result, x.largest()); });
    return result;
  }

  __device__ __forceinline__ std::uint64_t thread_sum(float row_max) const {
    std::uint64_t result = 0;
    for_each_pack([&](auto, const Values<T>& x) {
      result += fixed_point_sum(exponentials(x, x.all(row_max)), params_.softmax.scale);
    });
    return result;
  }

  __device__ __forceinline__ void store(float row_max, float inverse_sum) const {
    for_each_pack([&](auto where, const Values<T>& x) {
      store_pack(out_, where,
                 Pack<T>::narrow(exponentials(x, x.all(row_max)) * x.all(inverse_sum)));
    });
  }

 private:
  static constexpr int kPacks = 2;  // Loads in flight per thread.

  template <class Run>
  __device__ __forceinline__ void for_each_pack(Run run) const {
#pragma unroll 1
    for (std::int64_t iter = blockIdx.y;; iter += gridDim.y) {
      const RowFragment<T, kPacks, AnyPackCoord> fragment(iter, params_.softmax.grid.width,
                                                          AnyPackCoord<T>::skew_of(out_));
      if (!fragment[0].inside) return;
      FetchedPacks<T, kPacks> fetched;
      fetch(fetched, in_, fragment);
      fragment.for_each(
          [&](auto where) { run(where, masked(gpu::load<T>(fetched, where), mask_, where)); });
    }
  }

  const SoftmaxRowParams& params_;
  Row in_, mask_, out_;
};

}  // namespace spotweld::gpu
