// A thread's work item in the RoPE kernel, and the two ways in which it gets its angles.
//
// A HeadFragment is two packs of one head, chosen so that both elements of every rotary pair are in
// the same thread, and no shuffle is needed. The columns past the rotary width form fragments too,
// which are not rotated.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/fast_divmod.hpp"
#include "gpu/rows/access.cuh"
#include "quant/cuda/codes.cuh"
#include "rope/rope_params.hpp"

namespace spotweld::gpu {

/// How a head is cut into fragments. It has a rotary region, followed by a pass-through region.
struct HeadLayout {
  /// Fragment i of a region holds pack i of columns [begin, split) and pack i of [split, end). For
  /// half-split RoPE, `split` is where the second elements of the pairs begin. Interleaved pairs
  /// lie within a pack, so any pack boundary will do.
  struct Region {
    std::uint32_t begin, split, end;
  };

  Region rotary, pass_through;
  std::uint32_t rotary_fragments;
  FastDivmod fragments_per_head;

  HeadLayout(const RopeParams& p, std::uint32_t pack_size) {
    const auto pairs = static_cast<std::uint32_t>(p.pairs);
    const auto head_dim = static_cast<std::uint32_t>(p.head_dim);
    const std::uint32_t pass_through_fragments = ceil_div(head_dim - 2 * pairs, 2 * pack_size);
    rotary_fragments = ceil_div(pairs, pack_size);
    rotary = {0, p.interleaved ? std::min(rotary_fragments * pack_size, 2 * pairs) : pairs,
              2 * pairs};
    pass_through = {2 * pairs, std::min(2 * pairs + pass_through_fragments * pack_size, head_dim),
                    head_dim};
    fragments_per_head = FastDivmod(rotary_fragments + pass_through_fragments);
  }
};

template <class T, template <class> class Where>
struct HeadFragment {
  using Data = FetchedPacks<T, 2>;

  std::uint32_t head;  ///< Relative to the first head of the norm group.
  bool rotary;
  Where<T> first, second;

  /// Fragment number `index` of a norm group, counting through its heads in order.
  __device__ __forceinline__ static HeadFragment at(const HeadLayout& layout, std::uint32_t index) {
    const auto [head, in_head] = layout.fragments_per_head(index);
    const bool rotary = in_head < layout.rotary_fragments;
    const HeadLayout::Region region = rotary ? layout.rotary : layout.pass_through;
    const std::uint32_t column =
        (rotary ? in_head : in_head - layout.rotary_fragments) * kPackSize<T>;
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

  /// Rotates the pairs in `a` and `b`, the values of the two packs. `angles.read(low, high)`
  /// returns the angles of half a pack of pairs starting at `low`, followed by as many starting at
  /// `high`.
  template <class Angles>
  __device__ __forceinline__ void apply_rotation(Values<T>& a, Values<T>& b, const Angles& angles,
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
struct FragmentAngles {
  Values<T> cos, sin;
};

/// A token's angles, staged in smem. The tables' strides and dtype, the position id and any
/// computed angles are then handled once for all the heads of the CTA.
template <class T>
class SmemAngles {
 public:
  static constexpr int kMaxPairs = 2048;

  /// Every thread of the CTA must call this. `smem` has room for 2 * pairs floats.
  template <class Source>
  __device__ __forceinline__ SmemAngles(const Source& source, int pairs, float* smem)
      : cos_(smem), sin_(smem + pairs) {
#pragma unroll 1
    for (int pair = threadIdx.y * blockDim.x + threadIdx.x; pair < pairs;
         pair += blockDim.x * blockDim.y) {
      const Angle angle = source[pair];
      cos_[pair] = angle.cos;
      sin_[pair] = angle.sin;
    }
    __syncthreads();
  }

  __device__ __forceinline__ FragmentAngles<T> read(std::uint32_t low, std::uint32_t high) const {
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

/// Reads each angle from its source when it is needed, which works for any head dim and alignment.
template <class T>
class OnDemandAngles {
 public:
  __device__ OnDemandAngles(const TokenAngles& source, int pairs, float*)
      : angles_(source), last_pair_(pairs - 1) {}

  __device__ __forceinline__ FragmentAngles<T> read(std::uint32_t low, std::uint32_t high) const {
    constexpr int kHalf = kPackSize<T> / 2;
    FragmentAngles<T> result;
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
