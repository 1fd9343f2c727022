// One thread's share of a row of logits.
//
// Each warp has a run of neighbouring packs, so the order of the warps is that of the columns.
// Packs start at aligned addresses, wherever the row does, and are -inf outside the row. An
// element's place counts from the start of pack 0.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/rows/access.cuh"
#include "gpu/warp.cuh"
#include "sampling/draw.hpp"

namespace spotweld::gpu {

/// The row in global memory.
template <class T>
class RowPacks {
 public:
  static constexpr int kSize = kPackSize<T>;

  __device__ __forceinline__ RowPacks(const Row& row, int width)
      : row_(row), width_(width), skew_(AnyPack<T>::skew_of(row)) {}

  __device__ __forceinline__ int count() const { return ceil_div<unsigned>(width_ + skew_, kSize); }
  __device__ __forceinline__ std::uint32_t column_at(int place) const { return place - skew_; }

  /// The packs between these two are single accesses.
  __device__ __forceinline__ int first_whole() const { return skew_ != 0; }
  __device__ __forceinline__ int whole_end() const {
    return row_.step == 1 ? static_cast<unsigned>(width_ + skew_) / kSize : 0;
  }

  __device__ __forceinline__ const Pack<T>* address_of(int pack) const {
    return reinterpret_cast<const Pack<T>*>(row_.as<T>() - skew_) + pack;
  }

  __device__ __forceinline__ Pack<T> assemble(int pack) const {
    return assemble(row_, pack * kSize - skew_, width_);
  }

  __device__ __forceinline__ float value_at(int place) const {
    return column_at(place) < width_ ? float{row_.as<T>()[column_at(place) * row_.step]}
                                     : -kInfinity;
  }

 private:
  __device__ __noinline__ static Pack<T> assemble(Row row, int column, int width) {
    const AnyPack<T> where(column, width);
    return Pack<T>::narrow(where.inside_or(load_pack<T>(row, where).widen(), -kInfinity));
  }

  Row row_;
  int width_, skew_;
};

/// What the two kinds of share have in common. A warp's run is 32 parts of `part_packs` each.
template <class T, int kBlockThreads>
class Share {
 public:
  using Element = T;
  static constexpr int kThreads = kBlockThreads;

  __device__ __forceinline__ Share(const Row& row, int width, int part_packs)
      : row_(row, width),
        part_packs_(part_packs),
        begin_((blockIdx.y * kThreads + warp_id() * kWarpSize) * part_packs) {}

  /// The places of one part of the warp's run.
  __device__ __forceinline__ int first_place(int part) const {
    return first_pack(part) * kPackSize<T>;
  }
  __device__ __forceinline__ int part_places() const { return part_packs_ * kPackSize<T>; }
  __device__ __forceinline__ std::uint32_t column_at(int place) const {
    return row_.column_at(place);
  }

 protected:
  __device__ __forceinline__ int first_pack(int part) const { return begin_ + part * part_packs_; }
  __device__ __forceinline__ int end() const { return first_pack(kWarpSize); }

  RowPacks<T> row_;
  int part_packs_;
  int begin_;
};

/// Copied to shared memory, so that nothing is read twice. Lane `i` has part `i`. With an odd
/// number of packs in a part, the lanes' loads fall in different banks.
template <class T>
class HeldShare : public Share<T, 512> {
  using Base = Share<T, 512>;
  using Base::begin_, Base::end, Base::first_pack, Base::part_packs_, Base::row_;

 public:
  static constexpr bool kLanesHaveParts = true;

  static int part_packs(std::int64_t packs, int blocks) {
    return ceil_div(packs, blocks * Base::kThreads) | 1;
  }
  static std::size_t shared_bytes(int part_packs) {
    return std::size_t{kPackBytes} * Base::kThreads * part_packs;
  }

  __device__ __forceinline__ HeldShare(const Row& row, int width, int part_packs)
      : Base(row, width, part_packs) {
    extern __shared__ uint4 block_packs[];
    pack_0_ =
        pinned(smem_address(block_packs) - blockIdx.y * Base::kThreads * part_packs * kPackBytes);
  }

  __device__ __forceinline__ void start_loading() const {
    const int whole_end = min(end(), row_.whole_end());
    int pack = begin_ + lane_id();
    const auto assemble_next = [&] {
      held<Pack<T>>(pack) =
          pack < row_.count() ? row_.assemble(pack) : Pack<T>::narrow(Values<T>::all(-kInfinity));
      pack += kWarpSize;
    };
    if (pack < row_.first_whole()) assemble_next();
#pragma unroll 1
    for (; pack < whole_end; pack += kWarpSize) {
      cp_async_16(&held<Pack<T>>(pack), row_.address_of(pack));
    }
#pragma unroll 1
    while (pack < end()) assemble_next();
  }

  __device__ __forceinline__ void finish_loading() const {
    cp_async_wait_all();
    __syncwarp();
  }

  __device__ __forceinline__ float value_at(int place) const { return held<T>(place); }

  /// Calls `visit(index, pack)` for each of this thread's.
  template <class Visit>
  __device__ __forceinline__ void for_each_pack(Visit visit) const {
    const int first = first_pack(lane_id());
    visit(first, read(first));
#pragma unroll 1
    for (int index = first + 1; index < first + part_packs_; index += 2) {
      const Pack<T> packs[] = {read(index), read(index + 1)};
      visit(index, packs[0]);
      visit(index + 1, packs[1]);
    }
  }

  /// The warp calls `visit(token)` for the tokens from `floor` up, of the lanes that `have_some`.
  /// Those are usually few, so all lanes help with each.
  template <class Visit>
  __device__ __forceinline__ void for_each_of_few(bool have_some, float floor, Visit visit) const {
#pragma unroll 1
    for (unsigned lanes = __ballot_sync(kFullMask, have_some); lanes != 0; lanes &= lanes - 1) {
      const int first = this->first_place(__ffs(lanes) - 1);
#pragma unroll 1
      for (int place = first + lane_id(); place < first + this->part_places(); place += kWarpSize) {
        if (value_at(place) >= floor) visit(Token{value_at(place), row_.column_at(place)});
      }
    }
  }

 private:
  template <class Unit>
  __device__ __forceinline__ Unit& held(int index) const {
    return *static_cast<Unit*>(__cvta_shared_to_generic(pack_0_ + index * unsigned{sizeof(Unit)}));
  }

  __device__ __forceinline__ Pack<T> read(int pack) const {
    return {load_shared_pack(pack_0_ + pack * kPackBytes)};
  }

  unsigned pack_0_;  ///< Where in shared memory it would be.
};

/// Read again by every pass. The lanes take the run's packs in turn.
template <class T>
class RereadShare : public Share<T, 1024> {
  using Base = Share<T, 1024>;
  using Base::begin_, Base::end, Base::first_pack, Base::row_;

 public:
  static constexpr bool kLanesHaveParts = false;

  static int part_packs(std::int64_t packs, int blocks) {
    return ceil_div(packs, blocks * Base::kThreads);
  }
  static std::size_t shared_bytes(int) { return 0; }

  using Base::Base;

  __device__ void start_loading() const {}
  __device__ void finish_loading() const {}

  __device__ __forceinline__ float value_at(int place) const { return row_.value_at(place); }

  template <class Visit>
  __device__ __forceinline__ void for_each_pack(Visit visit) const {
    sweep(begin_ + lane_id(), end(), kWarpSize, visit);
  }

  /// The same for the part that has this lane's number.
  template <class Visit>
  __device__ __forceinline__ void for_each_pack_of_part(Visit visit) const {
    sweep(first_pack(lane_id()), first_pack(lane_id() + 1), 1, visit);
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void sweep(int pack, int end, int step, Visit visit) const {
    constexpr int kInFlight = 4;
    const int whole_end = min(end, row_.whole_end());
    const auto assemble_next = [&] {
      visit(pack, row_.assemble(pack));
      pack += step;
    };
    if (pack < row_.first_whole()) assemble_next();
#pragma unroll 1
    while (pack < whole_end) {
      Pack<T> packs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (pack + i * step < whole_end)
          packs[i].bits = __ldca(&row_.address_of(pack + i * step)->bits);
      }
#pragma unroll
      for (int i = 0; i < kInFlight && pack < whole_end; ++i, pack += step) visit(pack, packs[i]);
    }
#pragma unroll 1
    while (pack < min(end, row_.count())) assemble_next();
  }
};

}  // namespace spotweld::gpu
