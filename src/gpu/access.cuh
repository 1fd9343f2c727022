// Loads and stores of a row's packs.
//
// A kernel says which packs it means with one of the types below, and overloads do the rest.
// WholePack and Fragment promise 16-byte alignment, and compile to vector accesses alone. AnyPack
// looks at each row, and takes the slower ways of unaligned.cuh if it has to.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/rows.hpp"
#include "gpu/convert.cuh"
#include "gpu/unaligned.cuh"

namespace spotweld::gpu {

/// A pack of rows that are compact, aligned, contiguous and a whole number of packs wide.
template <class T>
struct WholePack {
  using Int = std::uint32_t;

  Int turn;
  Int column;   ///< Past the end of the row it is 0, so that loads need no test.
  bool inside;  ///< Stores do nothing without this.

  /// This thread's pack in one of the team's turns.
  __device__ WholePack(Int team_turn, std::int64_t width) : turn(team_turn) {
    column = (turn * blockDim.x + threadIdx.x) * kPackSize<T>;
    inside = column < static_cast<Int>(width);
    if (!inside) column = 0;
  }

  __device__ int count() const { return inside ? kPackSize<T> : 0; }
  __device__ bool is_one_access(const Row&, unsigned) const { return true; }
};

inline bool takes_whole_packs(const RowGrid& grid, DType dtype) {
  return grid.compact() && grid.width * size_of(dtype) % kPackBytes == 0;
}

inline bool takes_whole_packs(const Rows& rows) {
  return rows.compact() && rows.aligned_to(kPackBytes);
}

/// A pack of any row. Columns past the end load as zero and are not stored.
template <class T>
struct AnyPack {
  using Int = std::int64_t;

  Int column;
  int ahead;  ///< Columns from here to the end of the row, counted up to two packs.
  bool inside;

  __device__ AnyPack(Int turn, std::int64_t width)
      : column((turn * blockDim.x + threadIdx.x) * kPackSize<T>),
        ahead(max(min(width - column, Int{2 * kPackSize<T>}), Int{0})),
        inside(column < width) {}

  __device__ int count() const { return min(ahead, kPackSize<T>); }
  __device__ bool is_one_access(const Row& row, unsigned bytes) const {
    return ahead >= kPackSize<T> && row.aligned_to(bytes);
  }
};

/// All of a thread's packs of a row. Their loads go out together.
template <class T, int kPacks>
struct Fragment {
  using Values = Floats<kPacks * kPackSize<T>>;

  std::int64_t width;

  __device__ WholePack<T> operator[](int turn) const { return WholePack<T>(turn, width); }

  /// The values of the fragment, from `make(turn)` for those of each pack.
  template <class Make>
  __device__ __forceinline__ static Values join(Make make) {
    gpu::Values<T> packs[kPacks];
#pragma unroll
    for (int turn = 0; turn < kPacks; ++turn) packs[turn] = make(turn);
    return Values::from([&](int i) { return packs[i / kPackSize<T>][i % kPackSize<T>]; });
  }

  /// Calls `run(where, values)` for each pack.
  template <class Run>
  __device__ __forceinline__ void for_each(const Values& values, Run run) const {
#pragma unroll
    for (int turn = 0; turn < kPacks; ++turn) {
      run((*this)[turn], values.template part<kPackSize<T>>(turn));
    }
  }
};

/// A fragment as memory holds it. Nothing waits for its loads until it is widened.
template <class T, int kPacks>
struct Fetched {
  Pack<T> packs[kPacks];
};

/// The pack's columns of a row of Element, which is T or float.
template <class Element, class T, template <class> class Where>
__device__ __forceinline__ Values<T> load_as(const Row& row, const Where<T>& where) {
  constexpr int kEach = kPackSize<Element>;
  Values<Element> parts[kPackSize<T> / kEach];
#pragma unroll
  for (int i = 0; i < kPackSize<T> / kEach; ++i) {
    const Element* start = row.as<Element>();
    if (where.is_one_access(row, kPackBytes)) {
      parts[i] = Pack<Element>{reinterpret_cast<const uint4*>(start + where.column)[i]}.widen();
    } else if constexpr (std::is_same_v<Where<T>, AnyPack<T>>) {
      const std::int64_t column = where.column + i * kEach;
      parts[i] =
          load_unaligned(start + column * row.step, row.step, where.ahead - i * kEach, column == 0)
              .widen();
    }
  }
  return Values<T>::from([&](int i) { return parts[i / kEach][i % kEach]; });
}

template <class Element, class T, int kPacks>
__device__ __forceinline__ auto load_as(const Row& row, const Fragment<T, kPacks>& fragment) {
  return fragment.join([&](int turn) { return load_as<Element>(row, fragment[turn]); });
}

/// Some columns of a row that holds either T or float.
template <class T, class Where>
__device__ __forceinline__ auto load(const Row& row, const Where& where) {
  if (std::is_same_v<T, float> || row.dtype == DType::kFloat32) return load_as<float>(row, where);
  return load_as<T>(row, where);
}

/// Starts the loads of a row of T, if it is present.
template <class T, int kPacks>
__device__ __forceinline__ void fetch(Fetched<T, kPacks>& target, const Row& row,
                                      const Fragment<T, kPacks>& fragment) {
  if (!row) return;
#pragma unroll
  for (int turn = 0; turn < kPacks; ++turn) {
    target.packs[turn].bits = *reinterpret_cast<const uint4*>(row.as<T>() + fragment[turn].column);
  }
}

/// Lets a formula take fetched operands and rows alike.
template <class T, int kPacks>
__device__ __forceinline__ auto load(const Fetched<T, kPacks>& fetched,
                                     const Fragment<T, kPacks>& fragment) {
  return fragment.join([&](int turn) { return fetched.packs[turn].widen(); });
}

template <class T, int kPacks>
__device__ __forceinline__ auto load(const Fetched<T, kPacks>& fetched, const WholePack<T>& where) {
  return fetched.packs[where.turn].widen();
}

template <class T>
__device__ __forceinline__ void store(const Row& row, const WholePack<T>& where,
                                      const Values<T>& values) {
  if (!where.inside) return;
  *reinterpret_cast<uint4*>(row.as<T>() + where.column) = Pack<T>::narrow(values).bits;
}

/// The whole team must call this together.
template <class T>
__device__ __forceinline__ void store(const Row& row, const AnyPack<T>& where,
                                      const Values<T>& values) {
  T* first = row.as<T>() + where.column * row.step;
  if (where.is_one_access(row, kPackBytes)) {
    *reinterpret_cast<uint4*>(first) = Pack<T>::narrow(values).bits;
  } else {
    store_unaligned(first, row.step, where.ahead, Pack<T>::narrow(values));
  }
}

}  // namespace spotweld::gpu
