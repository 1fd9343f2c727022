// Coordinates that say which packs of a row a thread owns. They hold no data. The loads and stores
// in gpu/rows/access.cuh are overloaded on them, and kernels take the choice as a template
// parameter named `Where`.
//
// AlignedPackCoord assumes 16-byte alignment and compiles to nothing but vector accesses.
// AnyPackCoord checks each row at run time, and falls back on gpu/rows/unaligned.cuh when it must.
#pragma once

#include <cstdint>

#include "core/rows.hpp"
#include "gpu/convert.cuh"

namespace spotweld::gpu {

/// The position of one pack in a row. Use it only if takes_aligned_packs() holds for the grid and
/// for every operand.
template <class T>
struct AlignedPackCoord {
  using Int = std::uint32_t;

  Int column;     ///< The first column, or 0 past the end of the row so that loads need no test.
  bool inside;    ///< False past the end of the row, where stores do nothing.
  int index = 0;  ///< Which of a RowFragment's packs this is.

  __device__ AlignedPackCoord(Int first, std::int64_t end)
      : column(first < static_cast<Int>(end) ? first : 0), inside(first < static_cast<Int>(end)) {}

  __device__ static int skew_of(const Row&) { return 0; }
  __device__ int count() const { return inside ? kPackSize<T> : 0; }
  __device__ bool is_one_access(const Row&, unsigned) const { return true; }

  /// Returns `values` with `filler` in the columns that lie outside the row.
  __device__ Values<T> inside_or(const Values<T>& values, float filler) const {
    return inside ? values : values.all(filler);
  }
};

/// True if the grid allows 32-bit indexing and its rows are a whole number of packs wide.
inline bool takes_aligned_packs(const RowGrid& grid, DType dtype) {
  return grid.compact() && grid.width * size_of(dtype) % kPackBytes == 0;
}

/// True if the operand allows 32-bit indexing and its rows are contiguous and 16-byte aligned.
inline bool takes_aligned_packs(const Rows& rows) {
  return rows.compact() && rows.aligned_to(kPackBytes);
}

/// The position of one pack in a row of any width, stride and alignment. Columns outside the row
/// load as zero and are not stored.
template <class T>
struct AnyPackCoord {
  using Int = std::int64_t;

  Int column;  ///< The first column. It is negative in the first pack of a skewed row.
  int behind;  ///< The row's columns before `column`, capped at one pack. It may be negative.
  int ahead;   ///< The row's columns from `column` on, capped at two packs.
  bool inside;
  int index = 0;

  __device__ AnyPackCoord(Int first, std::int64_t end)
      : column(first),
        behind(min(first, Int{kPackSize<T>})),
        ahead(max(min(end - first, Int{2 * kPackSize<T>}), Int{0})),
        inside(first < end) {}

  /// Returns the skew of a row of T: how many columns before the row's start its first pack must
  /// begin for all the packs to be 16-byte aligned. Skewing changes which thread owns a column, so
  /// only kernels whose results do not depend on that may use it.
  __device__ static int skew_of(const Row& row) {
    return row.step == 1 ? reinterpret_cast<std::uintptr_t>(row.data) % kPackBytes / sizeof(T) : 0;
  }

  __device__ int count() const { return min(ahead, kPackSize<T>); }
  __device__ bool is_whole() const { return behind >= 0 && ahead >= kPackSize<T>; }

  /// True if this pack's columns, which occupy `bytes` in `row`, can be moved by aligned vector
  /// accesses.
  __device__ bool is_one_access(const Row& row, unsigned bytes) const {
    const unsigned address = reinterpret_cast<std::uintptr_t>(row.data) +
                             static_cast<unsigned>(column) * bytes / kPackSize<T>;
    return is_whole() && row.step == 1 && address % min(bytes, kPackBytes) == 0;
  }

  __device__ Values<T> inside_or(const Values<T>& values, float filler) const {
    if (is_whole()) return values;
    return Values<T>::from([&](int i) { return -behind <= i && i < ahead ? values[i] : filler; });
  }
};

/// Returns `row` with its dtype as a compile-time constant, so tests of the dtype fold away.
template <class T>
__device__ __forceinline__ Row assume_dtype(Row row) {
  row.dtype = kDTypeOf<T>;
  return row;
}

/// Returns `row` marked as present at compile time, so tests for an absent row fold away.
__device__ __forceinline__ Row assume_present(Row row) {
  row.present = true;
  return row;
}

/// Returns the first column of the pack that this thread takes in a given iteration.
template <class T, class Int>
__device__ __forceinline__ Int pack_column(Int iteration) {
  return (iteration * blockDim.x + threadIdx.x) * kPackSize<T>;
}

/// The coordinates of the kPacks packs that one thread owns in consecutive iterations of its team
/// (gpu/rows/team.hpp). They lie blockDim.x packs apart, so each access is coalesced across the
/// team. Loops over a fragment are unrolled, so its loads are in flight together.
template <class T, int kPacks, template <class> class Where = AlignedPackCoord>
struct RowFragment {
  using Int = typename Where<T>::Int;
  using Values = Floats<kPacks * kPackSize<T>>;

  Int first;
  std::int64_t width;

  /// Fragment `number` of the row covers the iterations from `number * kPacks` on. `skew` comes
  /// from skew_of().
  __device__ RowFragment(Int number, std::int64_t row_width, int skew = 0)
      : first(pack_column<T>(number * kPacks) - skew), width(row_width) {}

  /// True if this CTA's fragments include the row's first pack.
  __device__ bool starts_row() const { return first < Int{blockDim.x} * kPackSize<T>; }

  __device__ Where<T> operator[](int i) const {
    Where<T> where(first + i * blockDim.x * kPackSize<T>, width);
    where.index = i;
    return where;
  }

  /// Calls `make(where)` for each pack, and concatenates the values that it returns.
  template <class Make>
  __device__ __forceinline__ Values join(Make make) const {
    gpu::Values<T> packs[kPacks];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) packs[i] = make((*this)[i]);
    return Values::from([&](int i) { return packs[i / kPackSize<T>][i % kPackSize<T>]; });
  }

  /// Calls `run(where)` for each pack.
  template <class Run>
  __device__ __forceinline__ void for_each(Run run) const {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) run((*this)[i]);
  }

  /// Calls `run(where, pack_values)` for each pack, with that pack's share of `values`.
  template <class Run>
  __device__ __forceinline__ void for_each(const Values& values, Run run) const {
    for_each([&](const Where<T>& where) {
      run(where, values.template part<kPackSize<T>>(where.index));
    });
  }
};

/// Turns a run-time pack count into a template argument, by calling `run.operator()<packs>()`.
/// `packs` must be a power of two, up to kMaxPacks.
template <int kMaxPacks, class Run>
void with_packs(std::int64_t packs, Run run) {
  if constexpr (kMaxPacks > 1) {
    if (packs < kMaxPacks) return with_packs<kMaxPacks / 2>(packs, run);
  }
  run.template operator()<kMaxPacks>();
}

}  // namespace spotweld::gpu
