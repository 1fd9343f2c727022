// A thread's unit of RoPE's work: two packs of a head. They hold whole pairs, or else columns past
// the rotary width.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/fast_divmod.hpp"
#include "gpu/rows/access.cuh"
#include "quant/cuda/codes.cuh"
#include "rope/rope_params.hpp"

namespace spotweld::gpu {

/// How a head is cut into units.
struct HeadUnits {
  /// Unit i of a region has pack i of its columns before `split`, and pack i of those from there
  /// on.
  struct Region {
    std::uint32_t begin, split, end;
  };

  Region rotary, rest;
  std::uint32_t rotary_units;
  FastDivmod count;

  HeadUnits(const RopeParams& p, std::uint32_t pack_size) {
    const auto pairs = static_cast<std::uint32_t>(p.pairs);
    const auto head_dim = static_cast<std::uint32_t>(p.head_dim);
    const std::uint32_t rest_units = ceil_div(head_dim - 2 * pairs, 2 * pack_size);
    rotary_units = ceil_div(pairs, pack_size);
    rotary = {0, p.interleaved ? std::min(rotary_units * pack_size, 2 * pairs) : pairs, 2 * pairs};
    rest = {2 * pairs, std::min(2 * pairs + rest_units * pack_size, head_dim), head_dim};
    count = FastDivmod(rotary_units + rest_units);
  }
};

template <class T, template <class> class Where>
struct Unit {
  using Data = Fetched<T, 2>;

  std::uint32_t head;  ///< Counted from the first of its run.
  bool rotary;
  Where<T> first, second;

  /// Unit number `index` of a run of heads.
  __device__ __forceinline__ static Unit at(const HeadUnits& units, std::uint32_t index) {
    const auto [head, number] = units.count(index);
    const bool rotary = number < units.rotary_units;
    const HeadUnits::Region region = rotary ? units.rotary : units.rest;
    const std::uint32_t column = (rotary ? number : number - units.rotary_units) * kPackSize<T>;
    return {head, rotary, Where<T>(region.begin + column, region.split),
            Where<T>(region.split + column, region.end)};
  }

  __device__ __forceinline__ Data fetch(const Row& in) const {
    return {load_pack<T>(in, first), load_pack<T>(in, second)};
  }

  __device__ __forceinline__ void store(const Row& out, const Data& data) const {
    store_pack(out, first, data.packs[0]);
    store_pack(out, second, data.packs[1]);
  }

  __device__ __forceinline__ void store_e4m3(const Row& out, const Values<T>& a,
                                             const Values<T>& b) const {
    using Codes = PackCodes<T>;
    if (first.inside) Codes::store(out, first, Codes::encode(a, encode_e4m3_pair));
    if (second.inside) Codes::store(out, second, Codes::encode(b, encode_e4m3_pair));
  }

  __device__ __forceinline__ float sum_of_squares(const Data& data) const {
    const float of_second = second.inside ? data.packs[1].widen().sum_of_squares() : 0;
    return data.packs[0].widen().sum_of_squares() + of_second;
  }

  /// Turns the pairs in the values of the two packs. `angles.read(low, high)` gives the cosines and
  /// sines of half a pack's worth of pairs from `low` on, and then of as many from `high` on.
  template <class Angles>
  __device__ __forceinline__ void turn(Values<T>& a, Values<T>& b, const Angles& angles,
                                       bool interleaved) const {
    if (interleaved) {
      const auto [cos, sin] = angles.read(first.column / 2, second.column / 2);
      unzip(a, b);
      rotate(a, b, cos, sin);
      zip(a, b);
    } else {
      const auto [cos, sin] = angles.read(first.column, first.column + kPackSize<T> / 2);
      rotate(a, b, cos, sin);
    }
  }
};

template <class T>
struct UnitAngles {
  Values<T> cos, sin;
};

/// A token's angles in shared memory. The tables' strides and dtype, the position ids and computed
/// angles are thus dealt with once for many heads.
template <class T>
class StagedAngles {
 public:
  static constexpr int kMaxPairs = 2048;

  /// The whole block calls this. `memory` has room for all the pairs' Angles.
  template <class Source>
  __device__ __forceinline__ StagedAngles(const Source& source, int pairs, float* memory)
      : cos_(memory), sin_(memory + pairs) {
#pragma unroll 1
    for (int pair = threadIdx.y * blockDim.x + threadIdx.x; pair < pairs;
         pair += blockDim.x * blockDim.y) {
      const Angle angle = source[pair];
      cos_[pair] = angle.cos;
      sin_[pair] = angle.sin;
    }
    __syncthreads();
  }

  __device__ __forceinline__ UnitAngles<T> read(std::uint32_t low, std::uint32_t high) const {
    constexpr int kHalf = kPackSize<T> / 2;
    struct alignas(kHalf * sizeof(float)) Half : Floats<kHalf> {};
    const auto from = [&](const float* table) {
      const Half halves[] = {*reinterpret_cast<const Half*>(table + low),
                             *reinterpret_cast<const Half*>(table + high)};
      return Values<T>::from([&](int i) { return halves[i / kHalf][i % kHalf]; });
    };
    return {from(cos_), from(sin_)};
  }

 private:
  float* cos_;
  float* sin_;
};

/// Looks each angle up when it is needed, for heads of any width.
template <class T>
class LookedUpAngles {
 public:
  __device__ LookedUpAngles(const TokenAngles& source, int pairs, float*)
      : angles_(source), last_pair_(pairs - 1) {}

  __device__ __forceinline__ UnitAngles<T> read(std::uint32_t low, std::uint32_t high) const {
    constexpr int kHalf = kPackSize<T> / 2;
    UnitAngles<T> result;
#pragma unroll 1
    for (int i = 0; i < kPackSize<T>; ++i) {
      const Angle angle = angles_[min((i < kHalf ? low : high) + i % kHalf, last_pair_)];
      result.cos.data[i] = angle.cos;
      result.sin.data[i] = angle.sin;
    }
    return result;
  }

 private:
  TokenAngles angles_;
  std::uint32_t last_pair_;
};

}  // namespace spotweld::gpu
