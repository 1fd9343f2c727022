// The two sets of tokens that the kernel passes to draw(): a short list that one warp scans, and a
// whole row that a cluster holds. draw.hpp describes sum_mass() and pick().
#pragma once

#include <cstdint>

#include "gpu/fixed_point.cuh"
#include "gpu/sm90/cluster_scan.cuh"
#include "sampling/draw.hpp"

namespace spotweld::gpu {

/// `count` tokens, of which `at(i)` returns number `i`. All lanes of one warp make each call.
template <class At>
class WarpTokens {
 public:
  __device__ __forceinline__ WarpTokens(At at, int count, const FixedPointScale& scale)
      : at_(at), count_(count), scale_(scale) {}

  __device__ __forceinline__ std::uint64_t sum_mass(const TokenWeights& weights,
                                                    float threshold) const {
    std::uint64_t mass = 0;
#pragma unroll 1
    for (int first = 0; first < count_; first += kPerWarp) {
      mass += fixed_point_sum(weights.of(values_from(first), threshold), scale_);
    }
    return warp_sum(mass);
  }

  __device__ __forceinline__ Token pick(const TokenWeights& weights, float threshold,
                                        std::uint64_t point) const {
#pragma unroll 1
    for (int first = 0;; first += kPerWarp) {
      const Floats<kPerLane> e = weights.of(values_from(first), threshold);
      std::uint64_t masses[kPerLane];
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) masses[i] = to_fixed_point(e[i], scale_);
      const auto [item, within] = warp_search(masses, point);
      if (item < kPerWarp || first + kPerWarp >= count_) return at_(first + item);
      point = within;
    }
  }

 private:
  static constexpr int kPerLane = 4;
  static constexpr int kPerWarp = kPerLane * kWarpSize;

  __device__ __forceinline__ Floats<kPerLane> values_from(int first) const {
    return Floats<kPerLane>::from([&](int i) {
      const int index = first + lane_id() * kPerLane + i;
      return index < count_ ? at_(index).value : -kInfinity;
    });
  }

  At at_;
  int count_;
  FixedPointScale scale_;
};

/// A row that is spread over a cluster. Every thread of the cluster constructs this before
/// cluster_arrive_after_init(), and makes each call.
template <class Slice>
class ClusterTokens {
 public:
  using T = typename Slice::Element;

  __device__ __forceinline__ ClusterTokens(const Slice& slice, const FixedPointScale& scale,
                                           ClusterScan& scan)
      : slice_(slice), scan_(scan), scale_(scale) {
    if (threadIdx.x == 0) pick_mailbox().init();
  }

  /// Returns the maximum of this thread's values, or NaN if one is NaN. It must follow each load,
  /// because the others use the result to skip threads that have nothing above the threshold.
  __device__ __forceinline__ float find_thread_max() {
    thread_max_ = -kInfinity;
    slice_.for_each_pack(
        [&](int, const Pack<T>& pack) { thread_max_ = max_or_nan(thread_max_, pack.largest()); });
    return thread_max_;
  }

  /// Calls `visit(token)` once, on some thread, for each token at or above `threshold`.
  template <class Visit>
  __device__ __forceinline__ void for_each(float threshold, Visit visit) const {
    if (!(thread_max_ >= threshold)) return;
    slice_.for_each_pack([&](int index, const Pack<T>& pack) {
      if (!(pack.largest() >= threshold)) return;
      const Values<T> x = pack.widen();
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) {
        if (x[i] >= threshold) visit(Token{x[i], slice_.column_at(index * kPackSize<T> + i)});
      }
    });
  }

  /// Like for_each(), but faster if few threads have such a token.
  template <class Visit>
  __device__ __forceinline__ void for_each_sparse(float threshold, Visit visit) const {
    if constexpr (Slice::kLanesOwnChunks) {
      slice_.for_each_sparse(thread_max_ >= threshold, threshold, visit);
    } else {
      for_each(threshold, visit);
    }
  }

  /// Reduces the mass over the cluster, and keeps the partial sums that pick() needs.
  __device__ __forceinline__ std::uint64_t sum_mass(const TokenWeights& weights, float threshold) {
    thread_mass_ = 0;
    if (thread_max_ >= threshold) {
      slice_.for_each_pack(mass_accumulator(thread_mass_, weights, threshold));
    }
    warp_mass_ = warp_sum(thread_mass_);
    const std::uint64_t by_warp = scan_.by_warp(warp_mass_);
    const std::uint64_t by_cta = scan_.by_cta(warp_sum(by_warp));
    prefix_ = (lane_id() < blockIdx.y ? by_cta : 0) + (lane_id() < warp_id() ? by_warp : 0);
    return warp_sum(by_cta);
  }

  /// The one warp whose range contains `point` finds the token, and sends it to every CTA. In the
  /// warps after it, the unsigned subtraction wraps around, so they fail the test too.
  __device__ __forceinline__ Token pick(const TokenWeights& weights, float threshold,
                                        std::uint64_t point) {
    point -= warp_sum(prefix_);
    if (threadIdx.x == 0) pick_mailbox().expect(1);
    if (point < warp_mass_) {
      const Token token = pick_in_warp(weights, threshold, point);
      if (lane_id() < gridDim.y) pick_mailbox().send(lane_id(), 0, token);
    }
    const Token result = *pick_mailbox().receive(picks_++);
    return result;
  }

 protected:
  const Slice& slice_;
  ClusterScan& scan_;
  float thread_max_ = -kInfinity;

 private:
  /// Finds the chunk that contains `point`, and then the token within that chunk.
  __device__ __forceinline__ Token pick_in_warp(const TokenWeights& weights, float threshold,
                                                std::uint64_t point) const {
    std::uint64_t chunk_mass = thread_mass_;
    if constexpr (!Slice::kLanesOwnChunks) {
      slice_.for_each_pack_of_chunk(mass_accumulator(chunk_mass = 0, weights, threshold));
    }
    const auto [chunk, within] = warp_search({chunk_mass}, point);
    const auto at = [&, first = slice_.first_offset(chunk)](int i) {
      return Token{slice_.value_at(first + i), slice_.column_at(first + i)};
    };
    return WarpTokens(at, slice_.chunk_elements(), scale_).pick(weights, threshold, within);
  }

  /// A visitor that adds the mass of each pack to `mass`.
  __device__ __forceinline__ auto mass_accumulator(std::uint64_t& mass, const TokenWeights& weights,
                                                   float threshold) const {
    return [&, threshold](int, const Pack<T>& pack) {
      if (pack.largest() >= threshold)
        mass += fixed_point_sum(weights.of(pack.widen(), threshold), scale_);
    };
  }

  __device__ __forceinline__ static ClusterMailbox<Token, 1>& pick_mailbox() {
    __shared__ ClusterMailbox<Token, 1> mailbox;
    return mailbox;
  }

  FixedPointScale scale_;
  unsigned picks_ = 0;
  // From the last sum_mass(). Summed over the lanes, `prefix_` is the mass of all earlier warps.
  std::uint64_t thread_mass_ = 0, warp_mass_ = 0, prefix_ = 0;
};

}  // namespace spotweld::gpu
