// Loads and stores of a row's packs in global memory. Each function takes the coordinate of one
// pack or a whole RowFragment (gpu/rows/packs.cuh).
//
// load() returns FP32 values. To keep several operands' loads in flight together, call fetch() on
// each of them first and load() on the results later.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/rows/packs.cuh"
#include "gpu/rows/unaligned.cuh"

namespace spotweld::gpu {

/// Loads the columns at `where` from a row of Element, without converting them. If Element is wider
/// than T, those columns fill two packs, and `part` selects one.
template <class Element, class T, template <class> class Where>
__device__ __forceinline__ Pack<Element> load_pack(const Row& row, const Where<T>& where,
                                                   int part = 0) {
  const Element* start = row.as<Element>();
  if constexpr (std::is_same_v<Where<T>, AnyPackCoord<T>>) {
    if (!where.is_one_access(row, kPackSize<T> * sizeof(Element))) {
      const int skipped = part * kPackSize<Element>;
      if (!where.inside) return {};
      return load_unaligned(start + (where.column + skipped) * row.step, row.step,
                            where.behind + skipped, where.ahead - skipped);
    }
  }
  return {reinterpret_cast<const uint4*>(start + where.column)[part]};
}

/// Loads the columns at `where` as FP32 values, from a row of Element, which is T or float.
template <class Element, class T, template <class> class Where>
__device__ __forceinline__ Values<T> load_as(const Row& row, const Where<T>& where) {
  constexpr int kElements = kPackSize<Element>;
  Values<Element> parts[kPackSize<T> / kElements];
#pragma unroll
  for (int i = 0; i < kPackSize<T> / kElements; ++i)
    parts[i] = load_pack<Element>(row, where, i).widen();
  return Values<T>::from([&](int i) { return parts[i / kElements][i % kElements]; });
}

template <class Element, class T, int kPacks, template <class> class Where>
__device__ __forceinline__ auto load_as(const Row& row,
                                        const RowFragment<T, kPacks, Where>& fragment) {
  return fragment.join([&](const Where<T>& where) { return load_as<Element>(row, where); });
}

/// Loads a pack or a fragment as FP32 values, from a row that holds either T or float.
template <class T, class Where>
__device__ __forceinline__ auto load(const Row& row, const Where& where) {
  if (std::is_same_v<T, float> || row.dtype == DType::kFloat32) return load_as<float>(row, where);
  return load_as<T>(row, where);
}

/// A RowFragment's packs in registers, not yet converted. The thread does not stall on their loads
/// until it first uses them.
template <class T, int kPacks>
struct FetchedPacks {
  Pack<T> packs[kPacks];
};

/// Issues the loads of a fragment of a row of T. Does nothing for an absent row.
template <class T, int kPacks, template <class> class Where>
__device__ __forceinline__ void fetch(FetchedPacks<T, kPacks>& target, const Row& row,
                                      const RowFragment<T, kPacks, Where>& fragment) {
  if (!row) return;
  fragment.for_each(
      [&](const Where<T>& where) { target.packs[where.index] = load_pack<T>(row, where); });
}

/// Widens a fetched pack. With this overload, one formula can read either a Row or fetched packs.
template <class T, int kPacks, template <class> class Where>
__device__ __forceinline__ auto load(const FetchedPacks<T, kPacks>& fetched,
                                     const Where<T>& where) {
  return fetched.packs[where.index].widen();
}

template <class T, int kPacks, template <class> class Where>
__device__ __forceinline__ auto load(const FetchedPacks<T, kPacks>& fetched,
                                     const RowFragment<T, kPacks, Where>& fragment) {
  return fragment.join([&](const Where<T>& where) { return load<T>(fetched, where); });
}

/// Like FetchedPacks, for an aligned row that may hold either T or float, such as a norm's weight.
template <class T, int kPacks>
struct FetchedWeights {
  static constexpr int kMaxLoads = sizeof(float) / sizeof(T);

  uint4 bits[kPacks][kMaxLoads];
  bool is_float32;
};

template <class T, int kPacks>
__device__ __forceinline__ void fetch(FetchedWeights<T, kPacks>& target, const Row& row,
                                      const RowFragment<T, kPacks>& fragment) {
  target.is_float32 = target.kMaxLoads == 1 || row.dtype == DType::kFloat32;
  if (!row) return;
  fragment.for_each([&](const AlignedPackCoord<T>& where) {
    const auto* first = reinterpret_cast<const uint4*>(
        row.data + where.column * (target.is_float32 ? sizeof(float) : sizeof(T)));
    target.bits[where.index][0] = first[0];
    if (target.kMaxLoads == 2 && target.is_float32)
      target.bits[where.index][target.kMaxLoads - 1] = first[1];
  });
}

template <class T, int kPacks>
__device__ __forceinline__ auto load(const FetchedWeights<T, kPacks>& fetched,
                                     const RowFragment<T, kPacks>& fragment) {
  if (!fetched.is_float32) {
    return fragment.join([&](auto where) { return Pack<T>{fetched.bits[where.index][0]}.widen(); });
  }
  return fragment.join([&](auto where) {
    return Values<T>::from(
        [&](int i) { return Pack<float>{fetched.bits[where.index][i / 4]}.widen()[i % 4]; });
  });
}

/// Defers the loads to load(), for an operand that a kernel has no registers for.
__device__ __forceinline__ void fetch(Row& target, const Row& row, const auto& /*fragment*/) {
  target = row;
}

/// Stores one pack, skipping columns outside the row. Unlike store(), it involves no other thread.
template <class T>
__device__ __forceinline__ void store_pack(const Row& row, const AlignedPackCoord<T>& where,
                                           Pack<T> pack) {
  if (where.inside) *reinterpret_cast<uint4*>(row.as<T>() + where.column) = pack.bits;
}

template <class T>
__device__ __forceinline__ void store_pack(const Row& row, const AnyPackCoord<T>& where,
                                           Pack<T> pack) {
  if (where.is_one_access(row, kPackBytes)) {
    *reinterpret_cast<uint4*>(row.as<T>() + where.column) = pack.bits;
  } else if (where.inside) {
    store_elements(row.as<T>() + where.column * row.step, row.step, -where.behind, where.ahead,
                   pack);
  }
}

/// Stores one pack from each thread of a team. The whole team must call this, because in a
/// misaligned row neighbouring lanes exchange data to form aligned stores.
template <class T, template <class> class Where>
__device__ __forceinline__ void store(const Row& row, const Where<T>& where, const Pack<T>& pack) {
  if constexpr (std::is_same_v<Where<T>, AnyPackCoord<T>>) {
    T* first = row.as<T>() + where.column;
    const bool misaligned = reinterpret_cast<std::uintptr_t>(first) % kPackBytes != 0;
    if (row.step == 1 && misaligned && blockDim.x >= kWarpSize) {
      return store_spliced(first, where.ahead, pack);
    }
  }
  store_pack(row, where, pack);
}

template <class T, template <class> class Where>
__device__ __forceinline__ void store(const Row& row, const Where<T>& where,
                                      const Values<T>& values) {
  store(row, where, Pack<T>::narrow(values));
}

}  // namespace spotweld::gpu
