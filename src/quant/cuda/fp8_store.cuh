// The fast FP8 store, which quantizes from registers. It handles static scales, per-row scales, and
// per-group scales where a group fits within a warp. store.cuh describes the interface, and
// fp8_generic.cuh handles the other cases.
//
// put() only saves the thread's packs, because a scale may depend on the whole row. finish()
// reduces the amax, computes the scales and writes the codes.
//
// Computing a scale takes about as many instructions as converting a pack, so the lanes split that
// work. In each set of kPacks adjacent lanes, lane i owns the scale of iteration i: it computes the
// scale, stores it if need be, and broadcasts its reciprocal to the other lanes by shuffles.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "quant/cuda/codes.cuh"
#include "quant/encoded_rows.hpp"

namespace spotweld::gpu {

/// True if Fp8Store can write `out` with a team of `threads` threads per CTA.
inline bool fits_fp8_store(const EncodedRows& out, DType dtype, int threads) {
  // The kPacks lanes that share a scale cover up to this many columns, which must lie in one group.
  constexpr int kMaxColumnsPerLaneSet = 32;
  const Fp8Blocks& fp8 = out.fp8;
  if (fp8.dtype == DType::kFloat8E4M3Fnuz) return false;
  if (fp8.per_row) return true;
  const std::uint64_t lanes = packs_in(fp8.columns, dtype);
  return fp8.columns % kMaxColumnsPerLaneSet == 0 &&
         (out.static_scale ||
          (std::has_single_bit(lanes) && lanes <= std::min<std::uint64_t>(threads, kWarpSize)));
}

template <class T, int kPacks>
class Fp8Store {
  using Fragment = RowFragment<T, kPacks>;

 public:
  using Team = TeamReducer;

  __device__ Fp8Store(const EncodedRows& out, const CompactRowIndex& index)
      : out_(out), index_(index) {}

  /// Computes every address before pdl_wait(), where the time is free. A small batch would
  /// otherwise spend that time at the end of the kernel. Holding the addresses takes six registers.
  __device__ __forceinline__ void precompute(const Fragment& fragment, bool cold) {
    compute_addresses(fragment);
    precomputed_ = true;
    for (void** address : {&data_ptr_, &static_scale_ptr_, &scale_ptr_}) {
      *address = materialize(*address);
    }
    // Only the lane that writes a scale prefetches it. Requests for one cache line serialize, and
    // with every lane asking, 64 rows would take twice as long.
    if (cold && out_.static_scale && scale_ptr_ != nullptr) prefetch_l2(static_scale_ptr_);
  }

  __device__ __forceinline__ void begin(const Fragment& fragment) {
    if (!precomputed_) compute_addresses(fragment);
    if (out_.static_scale) scale_ = out_.fp8.rule.type.load(row_at(static_scale_ptr_), 0);
  }

  __device__ __forceinline__ void put(const AlignedPackCoord<T>& where, const Pack<T>& pack) {
    packs_[where.index] = pack;
  }

  __device__ __forceinline__ void finish(const Fragment& fragment, auto& team) {
    if (!precomputed_) compute_addresses(fragment);
    float amax = 0;
    if (!out_.static_scale) {
      const auto pack_amax = Floats<kPacks>::from(
          [&](int iter) { return fragment[iter].inside ? packs_[iter].amax() : 0.0F; });
      amax = out_.fp8.per_row ? team.amax(pack_amax.largest()) : group_amax(pack_amax);
    }
    // SplitReciprocal takes only 16-bit values. One pack for each thread means a small batch, which
    // would lose more to its branch than it saves.
    if constexpr (sizeof(T) == 4 || kPacks == 1) {
      out_.fp8.with_format(
          [&](const Fp8Blocks& fp8) { write(fragment, fp8, settle_scale(fp8, amax)); });
    } else {
      float scale;
      out_.fp8.with_format([&](const Fp8Blocks& fp8) { scale = settle_scale(fp8, amax); });
      if (out_.fp8.default_format && __all_sync(kFullMask, SplitReciprocal::takes(scale))) {
        return write_e4m3(fragment, scale);
      }
      write(fragment, out_.fp8, scale);
    }
  }

  __device__ int skew() const { return 0; }

 private:
  /// Computes the addresses of the row's codes and of the scale that this lane owns.
  __device__ __forceinline__ void compute_addresses(const Fragment& fragment) {
    const Fp8Blocks& fp8 = out_.fp8;
    const AlignedPackCoord<T> start = first_pack_of_own_scale(fragment);
    const auto [block, column_in_block] = fp8.columns_divmod(start.column);
    const auto scale_address = [&](const Rows& scales) {
      return fp8.rule.type.at(fp8.scales_of(scales, index_), block, [](void* at) { return at; });
    };
    data_ptr_ = out_.data[index_].data;
    static_scale_ptr_ = out_.static_scale ? scale_address(out_.static_scale) : nullptr;
    scale_ptr_ = start.inside && column_in_block == 0 && fp8.in_first_row_of_block(index_)
                     ? scale_address(out_.scale)
                     : nullptr;
  }

  __device__ __forceinline__ static Row row_at(void* address) {
    __builtin_assume(__isGlobal(address));
    return {static_cast<std::byte*>(address)};
  }

  /// Without precompute(), the codes may be bound for smem.
  __device__ __forceinline__ Row codes_row() const {
    return precomputed_ ? row_at(data_ptr_) : Row{static_cast<std::byte*>(data_ptr_)};
  }

  /// Returns the scale that this lane owns, and stores it if need be.
  __device__ __forceinline__ float settle_scale(const Fp8Blocks& fp8, float amax) const {
    const std::uint32_t scale = out_.static_scale ? scale_ : fp8.rule.code_for(amax);
    if (scale_ptr_ != nullptr) fp8.rule.type.store(row_at(scale_ptr_), 0, scale);
    return fp8.rule.type.decode(scale);
  }

  /// Returns the `value` of the lane that owns the scale of the pack at `where`.
  __device__ __forceinline__ static float from_owner(const AlignedPackCoord<T>& where,
                                                     float value) {
    return kPacks == 1 ? value : __shfl_sync(kFullMask, value, where.index, kPacks);
  }

  __device__ __forceinline__ void write(const Fragment& fragment, const Fp8Blocks& fp8,
                                        float scale) const {
    const Divisor own = Divisor::of(scale);
    fragment.for_each([&](const AlignedPackCoord<T>& where) {
      const Divisor divisor{from_owner(where, own.shift), from_owner(where, own.significand),
                            from_owner(where, own.inverse)};
      const Values<T> scaled = divide(packs_[where.index].widen(), divisor, fp8.reciprocal);
      const auto codes = fp8_codes<T>(scaled, fp8.dtype);
      if (where.inside) PackCodes<T>::store(codes_row(), where, codes);
    });
  }

  /// The usual case of write(), in half the instructions.
  __device__ __forceinline__ void write_e4m3(const Fragment& fragment, float scale) const {
    const auto own = SplitReciprocal::of(scale);
    fragment.for_each([&](const AlignedPackCoord<T>& where) {
      const SplitReciprocal inverse{from_owner(where, own.high), from_owner(where, own.low)};
      const auto codes = inverse.e4m3_codes(packs_[where.index]);
      if (where.inside) PackCodes<T>::store(codes_row(), where, codes);
    });
  }

  /// Lane i of a set owns the scale of iteration i. This is the set's first pack in that iteration.
  __device__ __forceinline__ static AlignedPackCoord<T> first_pack_of_own_scale(
      const Fragment& fragment) {
    return {fragment.first + threadIdx.x % kPacks * (blockDim.x - 1) * kPackSize<T>,
            fragment.width};
  }

  /// The amax of the group whose scale this lane owns, from the lane's amax in each iteration. This
  /// is a reduce-scatter over the set: each shuffle halves the number of iterations that a lane
  /// tracks. An ordinary reduction over the rest of the group follows.
  template <int kIters>
  __device__ __forceinline__ float group_amax(const Floats<kIters>& pack_amax) const {
    constexpr unsigned kDistance = kPacks / kIters;
    if constexpr (kIters > 1) {
      const bool odd = threadIdx.x & kDistance;
      return group_amax(Floats<kIters / 2>::from([&](int i) {
        const float kept = odd ? pack_amax[2 * i + 1] : pack_amax[2 * i];
        const float sent = odd ? pack_amax[2 * i] : pack_amax[2 * i + 1];
        return fmaxf(kept, __shfl_xor_sync(kFullMask, sent, kDistance));
      }));
    } else {
      const unsigned lanes = out_.fp8.columns_divmod.divisor() / kPackSize<T>;
      return lane_max<kDistance>(pack_amax[0], lanes);
    }
  }

  const EncodedRows& out_;
  CompactRowIndex index_;
  /// Known at compile time after inlining. Without precompute(), both begin() and finish() call
  /// compute_addresses(), and the compiler drops the results that each does not use.
  bool precomputed_ = false;
  void* data_ptr_;
  void* static_scale_ptr_;  ///< The static scale that this lane owns, or null.
  void* scale_ptr_;         ///< Where this lane stores its scale, or null if it stores none.
  std::uint32_t scale_ = 0;
  Pack<T> packs_[kPacks];
};

}  // namespace spotweld::gpu
