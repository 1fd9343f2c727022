// The store that quantizes to FP8 from registers: static scales, one for each row, or one for each
// group that a warp's lanes span. store.cuh says how a kernel uses a store.
//
// put() only keeps a thread's packs, as a scale may wait for the whole row. A scale also takes
// about as many instructions as a pack's codes, so the lanes share that work: among each kPacks
// neighbours, lane i finds the scale for turn i.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "quant/cuda/codes.cuh"
#include "quant/encoded.hpp"

namespace spotweld::gpu {

/// Whether Fp8Store can write `out`, for a team with this many threads in a block.
inline bool fits_fp8_store(const EncodedRows& out, DType dtype, int threads) {
  constexpr int kSharingColumns = 32;  // The most that the lanes which share a scale's work span.
  const Fp8Blocks& fp8 = out.fp8;
  if (fp8.dtype == DType::kFloat8E4M3Fnuz) return false;
  if (fp8.whole_rows) return true;
  const std::uint64_t lanes = packs_in(fp8.columns, dtype);
  return fp8.columns % kSharingColumns == 0 &&
         (out.static_scale ||
          (std::has_single_bit(lanes) && lanes <= std::min<std::uint64_t>(threads, kWarpSize)));
}

template <class T, int kPacks>
class Fp8Store {
  using Mine = RowFragment<T, kPacks>;

 public:
  using Team = TeamReducer;

  __device__ Fp8Store(const EncodedRows& out, const CompactRowIndex& index)
      : out_(out), index_(index) {}

  /// Finds every address now, where a small batch would otherwise wait for them at its end. That
  /// takes six registers.
  __device__ __forceinline__ void look_ahead(const Mine& mine, bool cold) {
    locate(mine);
    looked_ahead_ = true;
    for (void** address : {&data_, &given_, &written_}) *address = computed_now(*address);
    // Only the writer asks, as requests for one line queue up: 64 rows would take twice as long.
    if (cold && out_.static_scale && written_ != nullptr) prefetch_l2(given_);
  }

  __device__ __forceinline__ void begin(const Mine& mine) {
    if (!looked_ahead_) locate(mine);
    if (out_.static_scale) scale_ = out_.fp8.rule.type.load(row_at(given_), 0);
  }

  __device__ __forceinline__ void put(const WholePack<T>& where, const Pack<T>& pack) {
    packs_[where.turn] = pack;
  }

  __device__ __forceinline__ void finish(const Mine& mine, TeamReducer& team) {
    if (!looked_ahead_) locate(mine);
    float amax = 0;
    if (!out_.static_scale) {
      const auto maxima = Floats<kPacks>::from(
          [&](int turn) { return mine[turn].inside ? packs_[turn].largest_magnitude() : 0.0F; });
      amax =
          out_.fp8.whole_rows ? team.largest_magnitude(maxima.largest()) : largest_in_group(maxima);
    }
    out_.fp8.with_format([&](const Fp8Blocks& fp8) { write(mine, fp8, amax); });
  }

  __device__ int skew() const { return 0; }

 private:
  __device__ __forceinline__ void locate(const Mine& mine) {
    const Fp8Blocks& fp8 = out_.fp8;
    const WholePack<T> start = own_turn(mine);
    const auto [block, place] = fp8.by_columns(start.column);
    const auto scale_in = [&](const Rows& scales) {
      return fp8.rule.type.at(fp8.scales_of(scales, index_), block, [](void* at) { return at; });
    };
    data_ = out_.data[index_].data;
    given_ = out_.static_scale ? scale_in(out_.static_scale) : nullptr;
    written_ = start.inside && place == 0 && fp8.is_first(index_) ? scale_in(out_.scale) : nullptr;
  }

  __device__ __forceinline__ static Row row_at(void* address) {
    __builtin_assume(__isGlobal(address));
    return {static_cast<std::byte*>(address)};
  }

  __device__ __forceinline__ void write(const Mine& mine, const Fp8Blocks& fp8, float amax) const {
    const std::uint32_t scale = out_.static_scale ? scale_ : fp8.rule.code_for(amax);
    if (written_ != nullptr) fp8.rule.type.store(row_at(written_), 0, scale);
    const Divisor own = Divisor::of(fp8.rule.type.decode(scale));
    mine.for_each([&](const WholePack<T>& where) {
      const auto shared = [&](float value) {
        return kPacks == 1 ? value : __shfl_sync(kFullMask, value, where.turn, kPacks);
      };
      const Divisor divisor{shared(own.shift), shared(own.significand), shared(own.inverse)};
      const Values<T> scaled = divide(packs_[where.turn].widen(), divisor, fp8.reciprocal);
      const auto codes = fp8_codes<T>(scaled, fp8.dtype);
      if (where.inside) PackCodes<T>::store(row_at(data_), where, codes);
    });
  }

  /// The first of the neighbours' packs, in the turn whose scale this lane finds.
  __device__ __forceinline__ static WholePack<T> own_turn(const Mine& mine) {
    return {mine.first + threadIdx.x % kPacks * (blockDim.x - 1) * kPackSize<T>, mine.width};
  }

  /// Of the group in this lane's own turn. Each exchange halves the turns that a lane follows.
  template <int kTurns>
  __device__ __forceinline__ float largest_in_group(const Floats<kTurns>& maxima) const {
    constexpr unsigned kDistance = kPacks / kTurns;
    if constexpr (kTurns > 1) {
      const bool odd = threadIdx.x & kDistance;
      return largest_in_group(Floats<kTurns / 2>::from([&](int i) {
        const float kept = odd ? maxima[2 * i + 1] : maxima[2 * i];
        const float sent = odd ? maxima[2 * i] : maxima[2 * i + 1];
        return fmaxf(kept, __shfl_xor_sync(kFullMask, sent, kDistance));
      }));
    } else {
      const unsigned lanes = out_.fp8.by_columns.divisor() / kPackSize<T>;
      return lane_reduce<kDistance>(maxima[0], lanes, [](float a, float b) { return fmaxf(a, b); });
    }
  }

  const EncodedRows& out_;
  CompactRowIndex index_;
  bool looked_ahead_ = false;  ///< The compiler knows, and drops what locate() finds too soon.
  void* data_;
  void* given_;    ///< The static scale of this lane's turn, or null.
  void* written_;  ///< Where that turn's scale goes, if this lane is the one to write it.
  std::uint32_t scale_ = 0;
  Pack<T> packs_[kPacks];
};

}  // namespace spotweld::gpu
