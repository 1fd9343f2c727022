// The two kinds of `Tokens` that the kernel gives draw(): a few that one warp looks through, and a
// whole row that a cluster shares.
#pragma once

#include <cstdint>

#include "gpu/masses.cuh"
#include "gpu/sm90/cluster_scan.cuh"
#include "sampling/draw.hpp"

namespace spotweld::gpu {

/// `at(i)` is a token, for `i` from 0 to `count - 1`.
template <class At>
class WarpTokens {
 public:
  __device__ __forceinline__ WarpTokens(At at, int count, const MassScale& scale)
      : at_(at), count_(count), scale_(scale) {}

  __device__ __forceinline__ std::uint64_t weigh(const Weights& weights, float floor) const {
    std::uint64_t mass = 0;
#pragma unroll 1
    for (int first = 0; first < count_; first += kAtOnce) {
      mass += mass_of(weights.of(values_from(first), floor), scale_);
    }
    return warp_sum(mass);
  }

  __device__ __forceinline__ Token pick(const Weights& weights, float floor,
                                        std::uint64_t point) const {
#pragma unroll 1
    for (int first = 0;; first += kAtOnce) {
      const Floats<kEach> e = weights.of(values_from(first), floor);
      std::uint64_t masses[kEach];
#pragma unroll
      for (int i = 0; i < kEach; ++i) masses[i] = mass_of(e[i], scale_);
      const auto [item, within] = warp_search(masses, point);
      if (item < kAtOnce || first + kAtOnce >= count_) return at_(first + item);
      point = within;
    }
  }

 private:
  static constexpr int kEach = 4;
  static constexpr int kAtOnce = kEach * kWarpSize;

  __device__ __forceinline__ Floats<kEach> values_from(int first) const {
    return Floats<kEach>::from([&](int i) {
      const int index = first + lane_id() * kEach + i;
      return index < count_ ? at_(index).value : -kInfinity;
    });
  }

  At at_;
  int count_;
  MassScale scale_;
};

/// The whole cluster makes one of these before cluster_arrive_after_init(), and makes each call.
template <class Share>
class RowTokens {
 public:
  using T = typename Share::Element;

  __device__ __forceinline__ RowTokens(const Share& share, const MassScale& scale,
                                       ClusterScan& tally)
      : share_(share), scale_(scale), tally_(tally) {
    if (threadIdx.x == 0) picked().init();
  }

  /// Comes first, and returns the largest of this thread's values, or NaN if it has one.
  __device__ __forceinline__ float find_largest() {
    share_.for_each_pack(
        [&](int, const Pack<T>& pack) { largest_ = max_or_nan(largest_, pack.largest()); });
    return largest_;
  }

  /// Has some thread call `visit(token)` for each token from `floor` up.
  template <class Visit>
  __device__ __forceinline__ void for_each(float floor, Visit visit) const {
    if (!(largest_ >= floor)) return;
    share_.for_each_pack([&](int index, const Pack<T>& pack) {
      if (!(pack.largest() >= floor)) return;
      const Values<T> x = pack.widen();
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) {
        if (x[i] >= floor) visit(Token{x[i], share_.column_at(index * kPackSize<T> + i)});
      }
    });
  }

  /// The same, but faster if few threads have any.
  template <class Visit>
  __device__ __forceinline__ void for_each_of_few(float floor, Visit visit) const {
    if constexpr (Share::kLanesHaveParts) {
      share_.for_each_of_few(largest_ >= floor, floor, visit);
    } else {
      for_each(floor, visit);
    }
  }

  __device__ __forceinline__ std::uint64_t weigh(const Weights& weights, float floor) {
    mine_ = 0;
    if (largest_ >= floor) share_.for_each_pack(adding_to(mine_, weights, floor));
    in_warp_ = warp_sum(mine_);
    const std::uint64_t by_warp = tally_.by_warp(in_warp_);
    const std::uint64_t by_block = tally_.by_block(warp_sum(by_warp));
    ahead_ = (lane_id() < blockIdx.y ? by_block : 0) + (lane_id() < warp_id() ? by_warp : 0);
    return warp_sum(by_block);
  }

  __device__ __forceinline__ Token pick(const Weights& weights, float floor, std::uint64_t point) {
    point -= warp_sum(ahead_);
    if (threadIdx.x == 0) picked().expect(1);
    if (point < in_warp_) {
      const Token token = pick_in_warp(weights, floor, point);
      if (lane_id() < gridDim.y) picked().send(lane_id(), 0, token);
    }
    const Token result = *picked().receive(picks_++);
    return result;
  }

 private:
  __device__ __forceinline__ Token pick_in_warp(const Weights& weights, float floor,
                                                std::uint64_t point) const {
    std::uint64_t in_part = mine_;
    if constexpr (!Share::kLanesHaveParts) {
      share_.for_each_pack_of_part(adding_to(in_part = 0, weights, floor));
    }
    const auto [part, within] = warp_search({in_part}, point);
    const auto at = [&, first = share_.first_place(part)](int i) {
      return Token{share_.value_at(first + i), share_.column_at(first + i)};
    };
    return WarpTokens(at, share_.part_places(), scale_).pick(weights, floor, within);
  }

  __device__ __forceinline__ auto adding_to(std::uint64_t& mass, const Weights& weights,
                                            float floor) const {
    return [&, floor](int, const Pack<T>& pack) {
      if (pack.largest() >= floor) mass += mass_of(weights.of(pack.widen(), floor), scale_);
    };
  }

  __device__ __forceinline__ static Mailbox<Token, 1>& picked() {
    __shared__ Mailbox<Token, 1> mailbox;
    return mailbox;
  }

  const Share& share_;
  MassScale scale_;
  ClusterScan& tally_;
  float largest_ = -kInfinity;
  unsigned picks_ = 0;
  // The last weighing. The lanes' `ahead_` add up to the mass of the warps before this one.
  std::uint64_t mine_ = 0, in_warp_ = 0, ahead_ = 0;
};

}  // namespace spotweld::gpu
