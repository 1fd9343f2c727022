// A row that a cluster reads once from global memory, to find its few largest tokens.
//
// The row's packs are dealt round-robin to 256 groups, and each CTA takes an equal range of groups.
// Large logits crowd together in a vocabulary that is ordered by frequency, and this still spreads
// them over the groups and the CTAs. The members of a group take turns at its packs.
//
// A thread keeps no values. It deals its own packs round-robin to eight strands, and remembers the
// maximum of each. Only the strands that reach a bound are read again.
#pragma once

#include <cstdint>

#include "sampling/logits_slice.cuh"

namespace spotweld::gpu {

inline constexpr unsigned kGroups = 256;

/// Where a thread is among the groups. A CTA's size must be a multiple of kGroups, and the
/// cluster's a power of two.
struct GroupPlace {
  unsigned groups_in_cta, group, member;

  __device__ __forceinline__ GroupPlace() {
    const unsigned bits = __ffs(kGroups) - __ffs(gridDim.y);
    groups_in_cta = 1U << bits;
    group = blockIdx.y * groups_in_cta + (threadIdx.x & (groups_in_cta - 1));
    member = threadIdx.x >> bits;
  }
};

template <class T>
class StripedRow {
 public:
  __device__ __forceinline__ explicit StripedRow(const RowPacks<T>& row)
      : row_(row), first_(GroupPlace().member * kGroups + GroupPlace().group) {}

  /// Returns the maximum of this thread's values, or NaN if one is NaN.
  __device__ __forceinline__ float find_thread_max() {
    const int stride = cluster_threads(), begin = row_.aligned_begin(), end = row_.aligned_end();
    const Pack<T>* packs = row_.pack_0();
#pragma unroll 1
    for (int first = first_; first < end; first += kStrands * stride) {
      Pack<T> loaded[kStrands] = {};
#pragma unroll
      for (int i = 0; i < kStrands; ++i) {
        if (first + i * stride < end && (i > 0 || first >= begin)) {
          loaded[i].bits = __ldca(&packs[first + i * stride].bits);
        }
      }
#pragma unroll
      for (int i = 0; i < kStrands && first + i * stride < end; ++i) {
        if (i > 0 || first >= begin) maxima_.data[i] = max_or_nan(maxima_[i], loaded[i].largest());
      }
    }
    // What remains is a partial pack at either end of the row, or all of a strided row.
    if (begin != 0 || end != row_.count()) {
#pragma unroll 1
      for (int turn = 0, pack = first_; pack < row_.count(); ++turn, pack += stride) {
        if (pack >= begin && pack < end) continue;
        const float largest = row_.load(pack).largest();
        maxima_ = maxima_.from([&](int i) {
          return i == turn % kStrands ? max_or_nan(maxima_[i], largest) : maxima_[i];
        });
      }
    }
    return maxima_.largest();
  }

  /// Calls `visit(strand)` for each of this thread's strands that has a value at or above `bound`.
  /// A strand is named by its first pack, which is below 2^16.
  template <class Visit>
  __device__ __forceinline__ void for_each_strand_reaching(float bound, Visit visit) const {
    unsigned reaching = 0;
#pragma unroll
    for (int i = 0; i < kStrands; ++i) reaching |= (maxima_[i] >= bound) << i;
#pragma unroll 1
    for (; reaching != 0; reaching &= reaching - 1) {
      visit(first_ + (__ffs(reaching) - 1) * cluster_threads());
    }
  }

  /// Calls `visit(token)`, on some thread of the CTA, for each token at or above `bound` in `count`
  /// strands.
  template <class Visit>
  __device__ __forceinline__ void search_strands(const std::uint16_t* strands, unsigned count,
                                                 float bound, Visit visit) const {
    constexpr int kSize = kPackSize<T>, kInFlight = 5;
    const int stride = kStrands * cluster_threads() * kSize;
#pragma unroll 1
    for (unsigned item = threadIdx.x; item < count * kSize; item += blockDim.x) {
#pragma unroll 1
      for (int first = strands[item / kSize] * kSize + item % kSize; first < row_.count() * kSize;
           first += kInFlight * stride) {
        const auto values = row_.template values_at<kInFlight>(first, stride);
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (values[i] >= bound) visit(Token{values[i], row_.column_at(first + i * stride)});
        }
      }
    }
  }

 private:
  static constexpr int kStrands = 8;
  static_assert(kStrands * kMaxSliceThreads <= 1 << 16);

  __device__ __forceinline__ static int cluster_threads() { return blockDim.x * gridDim.y; }

  const RowPacks<T>& row_;
  int first_;
  Floats<kStrands> maxima_ = Floats<kStrands>::all(-kInfinity);
};

}  // namespace spotweld::gpu
