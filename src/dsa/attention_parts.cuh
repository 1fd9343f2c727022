// The parts of the tensor-core attention kernel. attention_mma.cu has its plan.
#pragma once

#include <cstdint>

#include "dsa/attention_params.hpp"
#include "gemm/fp8_halves.cuh"
#include "gpu/warp.cuh"

namespace spotweld::dsa {

using gpu::Floats;

inline constexpr int kWarps = 8;
inline constexpr int kTileKeys = KeySplit::kTileKeys;
/// Lane 4 g + j of warp w has these of the latent's columns, from 64 w + 16 j on.
inline constexpr int kLaneColumns = 16;

__device__ __forceinline__ int first_column() {
  return (gpu::this_warp() * 4 + gpu::this_lane() % 4) * kLaneColumns;
}

/// A lane's columns of one row, as pairs of float16.
struct Halves {
  std::uint32_t pairs[kLaneColumns / 2];

  __device__ __forceinline__ static Halves of_codes(uint4 codes) {
    const uint2 a = gemm::e4m3_as_halves(codes.x), b = gemm::e4m3_as_halves(codes.y);
    const uint2 c = gemm::e4m3_as_halves(codes.z), d = gemm::e4m3_as_halves(codes.w);
    return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
  }

  /// The four columns that are its share of an mma's depth.
  __device__ __forceinline__ uint2 four(int index) const {
    return {pairs[2 * index], pairs[2 * index + 1]};
  }
};

/// A lane's columns of one head's query.
struct Query {
  Halves halves;
  float factor;  ///< Undoes the power of two that brought the warp's columns into float16's range.

  /// `row` may be null, for zeros. The whole warp calls this together.
  template <class T>
  __device__ __forceinline__ static Query load(const std::byte* row) {
    const auto* packs = reinterpret_cast<const uint4*>(row) + first_column() / 8;
    const gpu::Pack<T> low{row ? packs[0] : uint4{}}, high{row ? packs[1] : uint4{}};
    const float amax = gpu::lane_reduce(fmaxf(low.largest_magnitude(), high.largest_magnitude()), 4,
                                        [](float a, float b) { return fmaxf(a, b); });
    const std::uint32_t exponent = max(bits_of(amax) >> 23, 32U);
    const auto shift = Floats<8>::all(from_bits((254 + 14 - exponent) << 23));
    const uint4 a = gpu::Pack<__half>::narrow(low.widen() * shift).bits;
    const uint4 b = gpu::Pack<__half>::narrow(high.widen() * shift).bits;
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}, from_bits((exponent - 14) << 23)};
  }
};

/// Where a part's keys are, in shared memory.
class KeyList {
 public:
  static constexpr int kBytesEach = sizeof(std::byte*) + sizeof(float);

  __device__ KeyList(std::byte* memory, int room)
      : entries_(reinterpret_cast<const std::byte**>(memory)),
        biases_(reinterpret_cast<float*>(entries_ + room)) {}

  __device__ __forceinline__ void set(int number, const Key& key) const {
    entries_[number] = key.entry.data;
    biases_[number] = key.bias;
  }

  /// Starts the loads of the lane's codes of a tile. Lane 4 g + j has keys g, g + 8 and so on.
  __device__ __forceinline__ void fetch(uint4 (&codes)[kTileKeys / 8], int first, int width) const {
#pragma unroll
    for (int i = 0; i < kTileKeys / 8; ++i) {
      const std::byte* entry = entries_[first + 8 * i + gpu::this_lane() / 4];
      const bool inside = entry != nullptr && first_column() < width;
      codes[i] = inside ? gpu::load_streamed(entry + first_column()) : uint4{};
    }
  }

  __device__ __forceinline__ Floats<4> biases(int first) const {
    return gpu::Pack<float>{*reinterpret_cast<const uint4*>(biases_ + first)}.widen();
  }

 private:
  const std::byte** entries_;
  float* biases_;
};

/// What a block's warps pass each other for a tile. The padding avoids bank conflicts.
template <int kHeads>
struct alignas(16) Exchange {
  float scores[kWarps][kHeads][kTileKeys + 8];  ///< Over each warp's columns, in powers of two.
  __half weights[kHeads][kTileKeys + 8];
  float factors[kHeads];  ///< For the sums so far.
};

/// The softmax of one head, kept by eight neighbouring lanes that have four keys of each tile.
class RunningSoftmax {
 public:
  __device__ explicit RunningSoftmax(bool is_lost) : mass_(is_lost ? from_bits(kNanBits) : 0) {}

  __device__ static unsigned head() { return threadIdx.x / 8; }

  /// Turns a tile's scores into weights.
  template <int kHeads>
  __device__ __forceinline__ void add(Exchange<kHeads>& exchange, const KeyList& keys, int first) {
    const unsigned key = threadIdx.x % 8 * 4;
    Floats<4> scores = keys.biases(first + key);
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const auto* share = reinterpret_cast<const uint4*>(&exchange.scores[warp][head()][key]);
      scores = scores + gpu::Pack<float>{*share}.widen();
    }
    const float raised = fmaxf(
        peak_, gpu::lane_reduce(scores.largest(), 8, [](float a, float b) { return fmaxf(a, b); }));
    const float kept = gpu::exp2_approx(peak_ - raised);
    const Floats<4> exact = two_to_the(scores - scores.all(raised));
    // The mass is of the weights as they are multiplied.
    const auto weights = gpu::Pack<__half>::narrow({exact[0], exact[1], exact[2], exact[3]});
    peak_ = raised;
    mass_ = fmaf(mass_, kept, weights.widen().part<4>(0).sum());
    *reinterpret_cast<uint2*>(&exchange.weights[head()][key]) = {weights.bits.x, weights.bits.y};
    if (key == 0) exchange.factors[head()] = kept;
  }

  /// The largest score and the mass of all tiles.
  __device__ __forceinline__ float2 finish() const {
    return {peak_, gpu::lane_reduce(mass_, 8, [](float a, float b) { return a + b; })};
  }

 private:
  float peak_ = -0x1p126F;  // Finite, so that a tile of skipped keys gives no NaN.
  float mass_;
};

}  // namespace spotweld::dsa
