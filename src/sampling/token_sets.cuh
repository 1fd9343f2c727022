// The two sets of tokens that the kernel passes to draw(): a short list that one warp scans, and a
// whole row that a cluster holds. draw.hpp describes sum_mass() and pick().
#pragma once

#include <cstdint>

#include "gpu/fixed_point.cuh"
#include "gpu/radix_select.cuh"
#include "gpu/sm90/cluster_scan.cuh"
#include "sampling/draw.hpp"

namespace spotweld::gpu {

__device__ __forceinline__ std::uint32_t warp_max(std::uint32_t key) {
  return __reduce_max_sync(kFullMask, key);
}

__device__ __forceinline__ std::uint64_t warp_max(std::uint64_t key) {
  const std::uint32_t high = warp_max(static_cast<std::uint32_t>(key >> 32));
  const std::uint32_t low = key >> 32 == high ? static_cast<std::uint32_t>(key) : 0;
  return std::uint64_t{high} << 32 | warp_max(low);
}

/// `count` tokens, of which `at(i)` returns number `i`. All lanes of one warp make each call, with
/// the weights that the constructor was given. The first 128 tokens, which are usually all of them,
/// stay in registers with their masses.
template <class At>
class WarpTokens {
 public:
  __device__ __forceinline__ WarpTokens(At at, int count, const TokenWeights& weights,
                                        const FixedPointScale& scale)
      : at_(at), count_(count), scale_(scale), first_tile_(tile_from(0, weights)) {}

  __device__ __forceinline__ std::uint64_t sum_mass(const TokenWeights& weights,
                                                    float threshold) const {
    std::uint64_t mass = first_tile_.mass(threshold);
#pragma unroll 1
    for (int first = kPerWarp; first < count_; first += kPerWarp) {
      mass += tile_from(first, weights).mass(threshold);
    }
    return warp_sum(mass);
  }

  __device__ __forceinline__ Token pick(const TokenWeights& weights, float threshold,
                                        std::uint64_t point) const {
    Tile tile = first_tile_;
#pragma unroll 1
    for (int first = 0;; first += kPerWarp, tile = tile_from(first, weights)) {
      std::uint64_t masses[kPerLane];
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) masses[i] = tile.mass_of(i, threshold);
      const auto [item, within] = warp_search(masses, point);
      if (item < kPerWarp || first + kPerWarp >= count_) return at_(first + item);
      point = within;
    }
  }

 private:
  static constexpr int kPerLane = 4;
  static constexpr int kPerWarp = kPerLane * kWarpSize;

  /// A lane's share of kPerWarp consecutive tokens.
  struct Tile {
    Floats<kPerLane> values;
    std::uint64_t masses[kPerLane];

    __device__ __forceinline__ std::uint64_t mass_of(int i, float threshold) const {
      return values[i] >= threshold ? masses[i] : 0;
    }

    __device__ __forceinline__ std::uint64_t mass(float threshold) const {
      std::uint64_t sum = 0;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) sum += mass_of(i, threshold);
      return sum;
    }
  };

  __device__ __forceinline__ Tile tile_from(int first, const TokenWeights& weights) const {
    Tile tile;
    tile.values = Floats<kPerLane>::from([&](int i) {
      const int index = first + lane_id() * kPerLane + i;
      return index < count_ ? at_(index).value : -kInfinity;
    });
    const Floats<kPerLane> e = weights.of(tile.values, -kInfinity);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) tile.masses[i] = to_fixed_point(e[i], scale_);
    return tile;
  }

  At at_;
  int count_;
  FixedPointScale scale_;
  Tile first_tile_;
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

  /// Follows the slice's start_loading(), and returns the row max, or NaN if the row has one. Later
  /// passes skip the threads whose own maximum is below their threshold.
  __device__ __forceinline__ float finish_loading() {
    slice_.finish_loading();
    thread_max_ = -kInfinity;
    slice_.template for_each_pack<8>(
        [&](int, const Pack<T>& pack) { thread_max_ = max_or_nan(thread_max_, pack.largest()); });
    // The NaN that GPU arithmetic produces has the highest ordered key.
    return from_ordered_key(cluster_max(ordered_key(thread_max_)));
  }

  /// Calls `visit(token)` once, on some thread, for each token at or above `threshold`.
  template <class Visit>
  __device__ __forceinline__ void for_each(float threshold, Visit visit) const {
    if (!(thread_max_ >= threshold)) return;
    slice_.for_each_pack_reaching(threshold, [&](int index, const Pack<T>& pack) {
      const Values<T> x = pack.widen();
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) {
        if (x[i] >= threshold) visit(Token{x[i], slice_.column_at(index * kPackSize<T> + i)});
      }
    });
  }

  /// Finds top-k's threshold by radix select, starting from a `guess` that is at least `lowest`.
  __device__ __forceinline__ float top_k_threshold(std::uint32_t k, float lowest, float guess,
                                                   float row_max) const {
    const RadixSelect search(k, kDTypeOf<T>, lowest, guess, row_max);
    return cluster_radix_select(search, [&](float from, auto count) {
      for_each(from, [&](const Token& token) { count(token.value); });
    });
  }

  /// The smallest of the warps' maxima that reach `lowest`. It is a guess for top_k_threshold().
  __device__ __forceinline__ float smallest_warp_max(float lowest) {
    const std::uint32_t key = warp_max(ordered_key(thread_max_));
    return from_ordered_key(~cluster_max(key >= ordered_key(lowest) ? ~key : 0));
  }

  /// Reduces the mass over the cluster, and keeps the partial sums that pick() needs.
  __device__ __forceinline__ std::uint64_t sum_mass(const TokenWeights& weights, float threshold) {
    thread_mass_ = 0;
    if (weights.keeps_all_logits(threshold)) {
      slice_.for_each_pack([&](int, const Pack<T>& pack) {
        thread_mass_ += mass_of(weights.of_logits(pack.widen()));
      });
    } else if (thread_max_ >= threshold) {
      slice_.for_each_pack_reaching(threshold, mass_accumulator(thread_mass_, weights, threshold));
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
    return *pick_mailbox().receive(picks_++);
  }

 protected:
  template <class Key>
  __device__ __forceinline__ Key cluster_max(Key key) {
    const Key in_cta = warp_max(static_cast<Key>(scan_.by_warp(warp_max(key))));
    return warp_max(static_cast<Key>(scan_.by_cta(in_cta)));
  }

  const Slice& slice_;

 private:
  /// Equals fixed_point_sum(), whose conversions would double the load on the units that compute
  /// the exponentials. Shifted into a double, a weight's bits stand for the weight times 2^-896.
  /// The product is a multiple of 2^-1074, the smallest subnormal, so its bits are the rounded
  /// integer.
  __device__ __forceinline__ std::uint64_t mass_of(const Values<T>& weights) const {
    const double factor = scale_.units_in_one() * 0x1p-178;
    std::uint64_t mass = 0;
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) {
      const double widened = __longlong_as_double(std::uint64_t{bits_of(weights[i])} << 29);
      mass += __double_as_longlong(widened * factor);
    }
    return mass;
  }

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
    return WarpTokens(at, slice_.chunk_elements(), weights, scale_)
        .pick(weights, threshold, within);
  }

  /// A visitor that adds the mass of each pack to `mass`.
  __device__ __forceinline__ auto mass_accumulator(std::uint64_t& mass, const TokenWeights& weights,
                                                   float threshold) const {
    return [&, threshold](int, const Pack<T>& pack) {
      mass += mass_of(weights.of(pack.widen(), threshold));
    };
  }

  __device__ __forceinline__ static ClusterMailbox<Token, 1>& pick_mailbox() {
    __shared__ ClusterMailbox<Token, 1> mailbox;
    return mailbox;
  }

  ClusterScan& scan_;
  FixedPointScale scale_;
  float thread_max_ = -kInfinity;
  unsigned picks_ = 0;
  // From the last sum_mass(). Summed over the lanes, `prefix_` is the mass of all earlier warps.
  std::uint64_t thread_mass_ = 0, warp_mass_ = 0, prefix_ = 0;
};

}  // namespace spotweld::gpu
