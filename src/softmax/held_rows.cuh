// The ways in which a thread holds its part of a row between softmax's three steps.
//
// Each is made before pdl_wait(), and is then asked to load(), and in turn for its
// largest() value, for its mass() below a peak, and to store() its results.
#pragma once

#include <cstdint>

#include "gpu/masses.cuh"
#include "gpu/rows/prefetch.cuh"
#include "softmax/mask.cuh"
#include "softmax/softmax_params.hpp"

namespace spotweld::gpu {

struct RowParams {
  SoftmaxParams softmax;
  PrefetchPlan prefetch;
};

/// In FP32, masked, and after the second step as exponentials. This takes the fewest instructions.
template <class T, int kPacks, template <class> class Where>
class WidenedRow {
 public:
  using Int = typename Where<T>::Int;
  static constexpr int kValues = kPacks * kPackSize<T>;
  static constexpr int kRegisters =
      24 + kValues + (kPacks >= 4 ? 2 * kPacks : 0) + (sizeof(Int) == 8 ? 24 : 0);

  __device__ __forceinline__ WidenedRow(const RowParams& params, const RowIndexOf<Int>& index)
      : params_(params),
        index_(index),
        in_(required(holding<T>(params.softmax.x[index]))),
        out_(params.softmax.out[index]),
        mine_(blockIdx.y, params.softmax.grid.width, Where<T>::skew_of(out_)) {
    if (params.prefetch.in_first_wave()) prefetch_l2(in_, mine_);
  }

  __device__ __forceinline__ void load() {
    const SoftmaxParams& p = params_.softmax;
    Fetched<T, kPacks> fetched;
    fetch(fetched, in_, mine_);
    if (params_.prefetch.leads()) params_.prefetch.request_ahead(in_, p.x, mine_);
    values_ = masked(fetched, p.mask ? p.mask[index_] : Row{}, mine_);
  }

  __device__ __forceinline__ float largest() const { return values_.largest(); }

  __device__ __forceinline__ std::uint64_t mass(float peak) {
    values_ = exponentials(values_, values_.all(peak));
    return mass_of(values_, params_.softmax.scale);
  }

  __device__ __forceinline__ void store(float, float normalizer) const {
    mine_.for_each(values_ * values_.all(normalizer), [&](auto where, const Values<T>& y) {
      store_pack(out_, where, Pack<T>::narrow(y));
    });
  }

 private:
  const RowParams& params_;
  RowIndexOf<Int> index_;
  Row in_, out_;
  RowFragment<T, kPacks, Where> mine_;
  Floats<kValues> values_;
};

/// As memory has it, with the exponentials computed twice. An SM then holds twice as
/// much of a 16-bit row, which hides a cluster's two exchanges. There is no mask.
///
/// The row may be misaligned, if the output is misaligned alike. The elements before its first
/// aligned pack and after its last go to the team's first threads, one of each.
template <class T, int kPacks>
class PackedRow {
 public:
  using Int = std::uint32_t;
  static constexpr int kRegisters = 32 + 4 * kPacks;

  __device__ __forceinline__ PackedRow(const RowParams& params, const CompactRowIndex& index)
      : params_(params),
        in_(required(holding<T>(params.softmax.x[index]))),
        out_(params.softmax.out[index]),
        head_(-AnyPack<T>::skew_of(out_) & (kPackSize<T> - 1)),
        tail_((static_cast<Int>(params.softmax.grid.width) - head_) % kPackSize<T>),
        mine_(blockIdx.y, static_cast<Int>(params.softmax.grid.width) - head_ - tail_) {
    in_.data += head_ * sizeof(T);
    out_.data += head_ * sizeof(T);
    if (params.prefetch.in_first_wave()) prefetch_l2(in_, mine_);
  }

  __device__ __forceinline__ void load() {
    fetch(fetched_, in_, mine_);
    for_each_end([&](int end, int column) { ends_.data[end] = in_.as<T>()[column]; });
    if (params_.prefetch.leads()) params_.prefetch.request_ahead(in_, params_.softmax.x, mine_);
  }

  __device__ __forceinline__ float largest() const {
    float result = ends_.largest();
    for_each_pack([&](auto, const Pack<T>& pack) { result = max_or_nan(result, pack.largest()); });
    return result;
  }

  __device__ __forceinline__ std::uint64_t mass(float peak) {
    const MassScale& scale = params_.softmax.scale;
    ends_ = exponentials(ends_, ends_.all(peak));
    std::uint64_t result = mass_of(ends_, scale);
    for_each_pack([&](auto, const Pack<T>& pack) {
      result += mass_of(exponentials(pack.widen(), Values<T>::all(peak)), scale);
    });
    return result;
  }

  __device__ __forceinline__ void store(float peak, float normalizer) const {
    // The assembler cannot see through a shuffle. It would otherwise spill to compute them once.
    const auto same_peak = Values<T>::all(__shfl_sync(kFullMask, peak, lane_in_warp()));
    for_each_pack([&](auto where, const Pack<T>& pack) {
      const Values<T> y = exponentials(pack.widen(), same_peak) * Values<T>::all(normalizer);
      store_pack(out_, where, Pack<T>::narrow(y));
    });
    for_each_end([&](int end, int column) { out_.as<T>()[column] = ends_[end] * normalizer; });
  }

 private:
  __device__ static int lane_in_warp() {
    return (threadIdx.y * blockDim.x + threadIdx.x) % kWarpSize;
  }

  template <class Run>
  __device__ __forceinline__ void for_each_pack(Run run) const {
    mine_.for_each([&](const WholePack<T>& where) {
      if (where.inside) run(where, fetched_.packs[where.turn]);
    });
  }

  /// Calls `run(end, column)` for this thread's elements, with columns counted from the first pack.
  template <class Run>
  __device__ __forceinline__ void for_each_end(Run run) const {
    const int place = blockIdx.y == 0 ? threadIdx.x : kPackSize<T>;
    if (place < head_) run(0, -1 - place);
    if (place < tail_) run(1, static_cast<int>(mine_.width) + place);
  }

  const RowParams& params_;
  Row in_, out_;
  int head_, tail_;
  RowFragment<T, kPacks> mine_;
  Fetched<T, kPacks> fetched_;
  Floats<2> ends_ = Floats<2>::all(-kInfinity);
};

/// Not at all: each step reads it again. This is for rows too wide for a team's registers.
template <class T>
class RereadRow {
 public:
  using Int = std::int64_t;
  static constexpr int kRegisters = RowTeam::kMaxRegisters;

  __device__ __forceinline__ RereadRow(const RowParams& params, const RowIndex& index)
      : params_(params),
        in_(params.softmax.x[index]),
        mask_(params.softmax.mask[index]),
        out_(params.softmax.out[index]) {}

  __device__ void load() const {}

  __device__ __forceinline__ float largest() const {
    float result = -kInfinity;
    sweep([&](auto, const Values<T>& x) { result = max_or_nan(result, x.largest()); });
    return result;
  }

  __device__ __forceinline__ std::uint64_t mass(float peak) const {
    std::uint64_t result = 0;
    sweep([&](auto, const Values<T>& x) {
      result += mass_of(exponentials(x, x.all(peak)), params_.softmax.scale);
    });
    return result;
  }

  __device__ __forceinline__ void store(float peak, float normalizer) const {
    sweep([&](auto where, const Values<T>& x) {
      store_pack(out_, where, Pack<T>::narrow(exponentials(x, x.all(peak)) * x.all(normalizer)));
    });
  }

 private:
  static constexpr int kPacks = 2;  // In flight.

  template <class Run>
  __device__ __forceinline__ void sweep(Run run) const {
#pragma unroll 1
    for (std::int64_t step = blockIdx.y;; step += gridDim.y) {
      const RowFragment<T, kPacks, AnyPack> mine(step, params_.softmax.grid.width,
                                                 AnyPack<T>::skew_of(out_));
      if (!mine[0].inside) return;
      Fetched<T, kPacks> fetched;
      fetch(fetched, in_, mine);
      mine.for_each(
          [&](auto where) { run(where, masked(gpu::load<T>(fetched, where), mask_, where)); });
    }
  }

  const RowParams& params_;
  Row in_, mask_, out_;
};

}  // namespace spotweld::gpu
