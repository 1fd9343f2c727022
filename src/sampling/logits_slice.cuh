// How the threads of a cluster divide a row of logits, and where they keep it.
//
// Each warp owns a contiguous range of packs, so warp order is column order, and a prefix sum over
// the warps locates a point of the mass. A warp's range is 32 chunks of `chunk_packs` packs each.
//
// Packs start at 16-byte boundaries even if the row does not, and elements outside the row read as
// -inf. An element's offset counts from the start of pack 0, so it exceeds its column by the row's
// skew.
//
// A slice gets its packs from `Packs`. That is RowPacks, or a class that computes them in load().
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "gpu/rows/access.cuh"
#include "gpu/runtime/launch.cuh"
#include "gpu/warp.cuh"
#include "sampling/draw.hpp"

namespace spotweld::gpu {

/// A row in global memory, addressed in aligned packs.
template <class T>
class RowPacks {
 public:
  using Element = T;
  static constexpr bool kInMemory = true;
  static constexpr int kSize = kPackSize<T>;

  __device__ __forceinline__ RowPacks(const Row& row, int width)
      : row_(row), width_(width), skew_(AnyPackCoord<T>::skew_of(row)) {}

  __device__ __forceinline__ int count() const { return ceil_div<unsigned>(width_ + skew_, kSize); }
  __device__ __forceinline__ std::uint32_t column_at(int offset) const { return offset - skew_; }

  /// The packs from aligned_begin() up to aligned_end() can be read with one 16-byte load.
  __device__ __forceinline__ int aligned_begin() const { return skew_ != 0; }
  __device__ __forceinline__ int aligned_end() const {
    return row_.step == 1 ? static_cast<unsigned>(width_ + skew_) / kSize : 0;
  }

  __device__ __forceinline__ const Pack<T>* address_of(int pack) const {
    return reinterpret_cast<const Pack<T>*>(row_.as<T>() - skew_) + pack;
  }

  /// Loads any other pack: one at an end of the row, or one of a strided row.
  __device__ __forceinline__ Pack<T> load(int pack) const {
    return load_edge(row_, pack * kSize - skew_, width_);
  }

  __device__ __forceinline__ float value_at(int offset) const {
    return column_at(offset) < width_ ? float{row_.as<T>()[column_at(offset) * row_.step]}
                                      : -kInfinity;
  }

 private:
  __device__ __noinline__ static Pack<T> load_edge(Row row, int column, int width) {
    const AnyPackCoord<T> where(column, width);
    return Pack<T>::narrow(where.inside_or(load_pack<T>(row, where).widen(), -kInfinity));
  }

  Row row_;
  int width_, skew_;
};

/// One thread's view of its warp's range. SmemSlice and GmemSlice build on this.
template <class Packs, int kCtaThreads>
class SliceBase {
 public:
  using Element = typename Packs::Element;
  static constexpr int kThreads = kCtaThreads;

  __device__ __forceinline__ SliceBase(const Packs& row, int chunk_packs)
      : row_(row),
        chunk_packs_(chunk_packs),
        begin_((blockIdx.y * kThreads + warp_id() * kWarpSize) * chunk_packs) {}

  __device__ __forceinline__ const Packs& packs() const { return row_; }

  /// The offset of the first element of one of the warp's chunks.
  __device__ __forceinline__ int first_offset(int chunk) const {
    return first_pack(chunk) * kPackSize<Element>;
  }
  __device__ __forceinline__ int chunk_elements() const {
    return chunk_packs_ * kPackSize<Element>;
  }
  __device__ __forceinline__ std::uint32_t column_at(int offset) const {
    return row_.column_at(offset);
  }

 protected:
  __device__ __forceinline__ int first_pack(int chunk) const {
    return begin_ + chunk * chunk_packs_;
  }
  __device__ __forceinline__ int end() const { return first_pack(kWarpSize); }

  Packs row_;
  int chunk_packs_;
  int begin_;
};

/// Copies the row to smem with cp.async, so that global memory is read once. Lane `i` owns chunk
/// `i`. A chunk has an odd number of packs, which keeps the lanes' loads free of bank conflicts.
template <class Packs>
class SmemSlice : public SliceBase<Packs, 512> {
  using T = typename Packs::Element;
  using Base = SliceBase<Packs, 512>;
  using Base::begin_, Base::end, Base::first_pack, Base::chunk_packs_, Base::row_;

 public:
  static constexpr bool kLanesOwnChunks = true;

  static int chunk_packs(std::int64_t packs, int ctas) {
    return ceil_div(packs, ctas * Base::kThreads) | 1;
  }
  static std::size_t smem_bytes(int chunk_packs) {
    return std::size_t{kPackBytes} * Base::kThreads * chunk_packs;
  }

  __device__ __forceinline__ SmemSlice(const Packs& row, int chunk_packs) : Base(row, chunk_packs) {
    extern __shared__ uint4 smem[];
    pack_0_ =
        warp_uniform(smem_address(smem) - blockIdx.y * Base::kThreads * chunk_packs * kPackBytes);
  }

  __device__ __forceinline__ void start_loading() const {
    int pack = begin_ + lane_id();
    const auto load_next = [&] {
      in_smem<Pack<T>>(pack) =
          pack < row_.count() ? row_.load(pack) : Pack<T>::narrow(Values<T>::all(-kInfinity));
      pack += kWarpSize;
    };
    if constexpr (Packs::kInMemory) {
      const int aligned_end = min(end(), row_.aligned_end());
      if (pack < row_.aligned_begin()) load_next();
#pragma unroll 1
      for (; pack < aligned_end; pack += kWarpSize) {
        cp_async_16(&in_smem<Pack<T>>(pack), row_.address_of(pack));
      }
    }
#pragma unroll 1
    while (pack < end()) load_next();
  }

  __device__ __forceinline__ void finish_loading() const {
    cp_async_wait_all();
    __syncwarp();
  }

  __device__ __forceinline__ float value_at(int offset) const { return in_smem<T>(offset); }

  /// Calls `visit(index, pack)` for each of this thread's packs.
  template <class Visit>
  __device__ __forceinline__ void for_each_pack(Visit visit) const {
    const int first = first_pack(lane_id());
    visit(first, read(first));
#pragma unroll 1
    for (int index = first + 1; index < first + chunk_packs_; index += 2) {
      const Pack<T> packs[] = {read(index), read(index + 1)};
      visit(index, packs[0]);
      visit(index + 1, packs[1]);
    }
  }

  /// Calls `visit(token)` for each token at or above `threshold`, in the chunks of the lanes that
  /// pass `has_any`. Few lanes usually do, so the whole warp scans each such chunk together, and
  /// all its lanes must call this.
  template <class Visit>
  __device__ __forceinline__ void for_each_sparse(bool has_any, float threshold,
                                                  Visit visit) const {
#pragma unroll 1
    for (unsigned lanes = __ballot_sync(kFullMask, has_any); lanes != 0; lanes &= lanes - 1) {
      const int first = this->first_offset(__ffs(lanes) - 1);
#pragma unroll 1
      for (int offset = first + lane_id(); offset < first + this->chunk_elements();
           offset += kWarpSize) {
        if (value_at(offset) >= threshold) visit(Token{value_at(offset), row_.column_at(offset)});
      }
    }
  }

 private:
  template <class Item>
  __device__ __forceinline__ Item& in_smem(int index) const {
    return *static_cast<Item*>(__cvta_shared_to_generic(pack_0_ + index * unsigned{sizeof(Item)}));
  }

  __device__ __forceinline__ Pack<T> read(int pack) const {
    return {load_shared_pack(pack_0_ + pack * kPackBytes)};
  }

  unsigned pack_0_;  ///< The smem address that pack 0 of the row would have.
};

/// Reads the row from global memory in every pass, for rows that do not fit in the cluster's smem.
/// The lanes take the warp's packs round-robin, so that their loads coalesce.
template <class Packs>
class GmemSlice : public SliceBase<Packs, 1024> {
  using T = typename Packs::Element;
  using Base = SliceBase<Packs, 1024>;
  using Base::begin_, Base::end, Base::first_pack, Base::row_;

 public:
  static constexpr bool kLanesOwnChunks = false;

  static int chunk_packs(std::int64_t packs, int ctas) {
    return ceil_div(packs, ctas * Base::kThreads);
  }
  static std::size_t smem_bytes(int) { return 0; }

  using Base::Base;

  __device__ void start_loading() const {}
  __device__ void finish_loading() const {}

  __device__ __forceinline__ float value_at(int offset) const { return row_.value_at(offset); }

  /// Calls `visit(index, pack)` for each of this thread's packs.
  template <class Visit>
  __device__ __forceinline__ void for_each_pack(Visit visit) const {
    visit_packs(begin_ + lane_id(), end(), kWarpSize, visit);
  }

  /// Calls `visit(index, pack)` for each pack of chunk `lane_id()`, for a pick that needs the mass
  /// of each chunk.
  template <class Visit>
  __device__ __forceinline__ void for_each_pack_of_chunk(Visit visit) const {
    visit_packs(first_pack(lane_id()), first_pack(lane_id() + 1), 1, visit);
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void visit_packs(int pack, int end, int step, Visit visit) const {
    const auto load_next = [&] {
      visit(pack, row_.load(pack));
      pack += step;
    };
    if constexpr (Packs::kInMemory) {
      constexpr int kInFlight = 4;
      const int aligned_end = min(end, row_.aligned_end());
      if (pack < row_.aligned_begin()) load_next();
#pragma unroll 1
      while (pack < aligned_end) {
        Pack<T> packs[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (pack + i * step < aligned_end) {
            packs[i].bits = __ldca(&row_.address_of(pack + i * step)->bits);
          }
        }
#pragma unroll
        for (int i = 0; i < kInFlight && pack < aligned_end; ++i, pack += step)
          visit(pack, packs[i]);
      }
    }
#pragma unroll 1
    while (pack < min(end, row_.count())) load_next();
  }
};

/// The most threads that share a row.
inline constexpr int kMaxSliceThreads = 8192;

/// Chooses a slice and a cluster size for `rows` rows of `packs` packs each, and calls
/// `launch_with.operator()<Slice>(shape, chunk_packs)`.
template <class Packs, class Launch>
void with_slice(std::int64_t rows, std::int64_t packs, const Queue& queue, Launch launch_with) {
  using Smem = SmemSlice<Packs>;
  using Gmem = GmemSlice<Packs>;
  const auto fits = [&](int ctas) {
    return Smem::smem_bytes(Smem::chunk_packs(packs, ctas)) <= kMaxDynamicSmemBytes;
  };
  const auto gains_from_more_ctas = [&](int ctas) {
    return Smem::chunk_packs(packs, ctas) > 1 && 2 * ctas * rows <= queue.sm_count();
  };
  const auto run = [&]<class Slice>(int ctas) {
    const int chunk_packs = Slice::chunk_packs(packs, ctas);
    const LaunchShape shape{dim3(rows, ctas), dim3(Slice::kThreads),
                            Slice::smem_bytes(chunk_packs)};
    launch_with.template operator()<Slice>(shape, chunk_packs);
  };
  // The cluster grows until the row fits in smem, and then further while SMs would be left idle.
  const int max_ctas = std::bit_floor<unsigned>(queue.max_cluster_size());
  int ctas = 1;
  while (ctas < max_ctas && (!fits(ctas) || gains_from_more_ctas(ctas))) ctas *= 2;
  if (fits(ctas)) return run.template operator()<Smem>(ctas);
  run.template operator()<Gmem>(std::min(ctas, kMaxSliceThreads / Gmem::kThreads));
}

}  // namespace spotweld::gpu
