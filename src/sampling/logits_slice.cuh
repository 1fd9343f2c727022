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

  /// address_of(0), for a loop in which ptxas would compute that again for each load.
  __device__ __forceinline__ const Pack<T>* pack_0() const {
    return static_cast<const Pack<T>*>(materialize(row_.as<T>() - skew_));
  }

  /// Prefetches this CTA's share of the first `packs` aligned packs into L2.
  __device__ __forceinline__ void prefetch(int packs) const {
    constexpr int kPacksPerRequest = 256;
    const int end = min(aligned_end(), packs);
    if (lane_id() != 0) return;
#pragma unroll 1
    for (int pack = aligned_begin() + (warp_id() * gridDim.y + blockIdx.y) * kPacksPerRequest;
         pack < end; pack += warps_in_cta() * gridDim.y * kPacksPerRequest) {
      prefetch_l2(address_of(pack), min(end - pack, kPacksPerRequest) * kPackBytes);
    }
  }

  /// Loads any other pack: one at an end of the row, or one of a strided row.
  __device__ __forceinline__ Pack<T> load(int pack) const {
    return load_edge(row_, pack * kSize - skew_, width_);
  }

  __device__ __forceinline__ float value_at(int offset) const {
    return column_at(offset) < width_ ? float{row_.as<T>()[column_at(offset) * row_.step]}
                                      : -kInfinity;
  }

  /// N values that are `stride` apart, with one address computed in full.
  template <int N>
  __device__ __forceinline__ Floats<N> values_at(int offset, int stride) const {
    const T* first = row_.as<T>() + (offset - skew_) * row_.step;
    const std::int64_t step = stride * row_.step;
    return Floats<N>::from([&](int i) {
      return column_at(offset + i * stride) < width_ ? float{first[i * step]} : -kInfinity;
    });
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
template <class Packs>
class SliceBase {
 public:
  using Element = typename Packs::Element;

  __device__ __forceinline__ SliceBase(const Packs& row, int chunk_packs)
      : row_(row),
        chunk_packs_(chunk_packs),
        begin_((blockIdx.y * blockDim.x + warp_id() * kWarpSize) * chunk_packs) {}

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
class SmemSlice : public SliceBase<Packs> {
  using T = typename Packs::Element;
  using Base = SliceBase<Packs>;
  using Base::begin_, Base::end, Base::first_pack, Base::chunk_packs_, Base::row_;

 public:
  static constexpr bool kLanesOwnChunks = true;

  __device__ __forceinline__ SmemSlice(const Packs& row, int chunk_packs) : Base(row, chunk_packs) {
    extern __shared__ uint4 smem[];
    pack_0_ = warp_uniform(smem_address(smem) - blockIdx.y * blockDim.x * chunk_packs * kPackBytes);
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
  template <int kInFlight = 2, class Visit>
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

  /// The same for the packs that have a value at or above `threshold`. Each lane finds its own
  /// first, so that the warp makes only as many visits as its busiest lane.
  template <class Visit>
  __device__ __forceinline__ void for_each_pack_reaching(float threshold, Visit visit) const {
    const int first = first_pack(lane_id());
    unsigned reaching = 0;
    for_each_pack([&](int index, const Pack<T>& pack) {
      if (pack.largest() >= threshold) reaching |= 1U << (index - first);
    });
#pragma unroll 1
    for (; reaching != 0; reaching &= reaching - 1) {
      const int index = first + __ffs(reaching) - 1;
      visit(index, read(index));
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

/// Reads the row from global memory in every pass, for rows that do not fit in the cluster's smem
/// or should need only one pass. The lanes take the warp's packs round-robin, so that their loads
/// coalesce.
template <class Packs>
class GmemSlice : public SliceBase<Packs> {
  using T = typename Packs::Element;
  using Base = SliceBase<Packs>;
  using Base::begin_, Base::end, Base::first_pack, Base::row_;

 public:
  static constexpr bool kLanesOwnChunks = false;

  using Base::Base;

  __device__ void start_loading() const {}
  __device__ void finish_loading() const {}

  __device__ __forceinline__ float value_at(int offset) const { return row_.value_at(offset); }

  /// Calls `visit(index, pack)` for each of this thread's packs, in no particular order. A visitor
  /// that does little needs more loads in flight to keep memory busy.
  template <int kInFlight = 2, class Visit>
  __device__ __forceinline__ void for_each_pack(Visit visit) const {
    visit_packs<kInFlight>(begin_ + lane_id(), end(), kWarpSize, visit);
  }

  /// The same for the packs that have a value at or above `threshold`.
  template <class Visit>
  __device__ __forceinline__ void for_each_pack_reaching(float threshold, Visit visit) const {
    for_each_pack([&](int index, const Pack<T>& pack) {
      if (pack.largest() >= threshold) visit(index, pack);
    });
  }

  /// Calls `visit(index, pack)` for each pack of chunk `lane_id()`, for a pick that needs the mass
  /// of each chunk.
  template <class Visit>
  __device__ __forceinline__ void for_each_pack_of_chunk(Visit visit) const {
    visit_packs<2>(first_pack(lane_id()), first_pack(lane_id() + 1), 1, visit);
  }

 private:
  template <int kInFlight, class Visit>
  __device__ __forceinline__ void visit_packs(int first, int end, int step, Visit visit) const {
    int pack = first;
    if constexpr (Packs::kInMemory) {
      const int aligned_end = min(end, row_.aligned_end());
      const Pack<T>* packs = row_.pack_0();
      if (first < row_.aligned_begin()) pack += step;
#pragma unroll 1
      while (pack < aligned_end) {
        Pack<T> loaded[kInFlight] = {};
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (pack + i * step < aligned_end) loaded[i].bits = __ldca(&packs[pack + i * step].bits);
        }
#pragma unroll
        for (int i = 0; i < kInFlight && pack < aligned_end; ++i, pack += step) {
          visit(pack, loaded[i]);
        }
      }
      // The loop below takes a misaligned first pack before the packs that remain.
      if (first >= row_.aligned_begin()) first = pack, pack += step;
    } else {
      pack += step;
    }
#pragma unroll 1
    for (; first < min(end, row_.count()); first = pack, pack += step) {
      visit(first, row_.load(first));
    }
  }
};

/// The most threads that share a row, and the fewest in a CTA.
inline constexpr int kMaxSliceThreads = 8192, kMinSliceThreads = 256;
static_assert(kMaxDynamicSmemBytes / (kMinSliceThreads * kPackBytes) <= 32,
              "SmemSlice marks the packs of a chunk in one word");

/// How a launch divides its rows.
struct SlicePlan {
  std::int64_t rows, packs;
  bool in_smem;
  int ctas, threads;

  int chunk_packs() const { return ceil_div(packs, ctas * threads) | (in_smem ? 1 : 0); }
  std::size_t smem_bytes() const {
    return in_smem ? std::size_t{kPackBytes} * threads * chunk_packs() : 0;
  }
  bool fits() const { return smem_bytes() <= kMaxDynamicSmemBytes; }
};

/// Chooses a slice and a cluster size for `rows` rows of `packs` packs each.
inline SlicePlan plan_slices(std::int64_t rows, std::int64_t packs, const Queue& queue) {
  SlicePlan plan{rows, packs, true, 1, 512};
  const auto gains_from_more_ctas = [&] {
    return plan.chunk_packs() > 1 && 2 * plan.ctas * rows <= queue.sm_count();
  };
  // The cluster grows until the row fits in smem, and then further while SMs would be left idle.
  const int max_ctas = std::bit_floor<unsigned>(queue.max_cluster_size());
  while (plan.ctas < max_ctas && (!plan.fits() || gains_from_more_ctas())) plan.ctas *= 2;
  return plan.fits()
             ? plan
             : SlicePlan{rows, packs, false, std::min(plan.ctas, kMaxSliceThreads / 1024), 1024};
}

/// Calls `launch_with.operator()<Slice>(shape, chunk_packs)` with the slice that `plan` chose.
template <class Packs, class Launch>
void with_slice(const SlicePlan& plan, Launch launch_with) {
  const LaunchShape shape{dim3(plan.rows, plan.ctas), dim3(plan.threads), plan.smem_bytes()};
  plan.in_smem ? launch_with.template operator()<SmemSlice<Packs>>(shape, plan.chunk_packs())
               : launch_with.template operator()<GmemSlice<Packs>>(shape, plan.chunk_packs());
}

}  // namespace spotweld::gpu
