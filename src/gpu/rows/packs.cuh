// Which packs of a row a thread means. The loads and stores of access.cuh overload on these types.
//
// WholePack promises 16-byte alignment, and compiles to vector accesses alone. AnyPack looks at
// each row, and takes the slower ways of unaligned.cuh if it has to.
#pragma once

#include <cstdint>

#include "core/rows.hpp"
#include "gpu/convert.cuh"

namespace spotweld::gpu {

/// A pack of rows that are compact, aligned, contiguous and a whole number of packs wide.
template <class T>
struct WholePack {
  using Int = std::uint32_t;

  Int column;    ///< Past the end of the row it is 0, so that loads need no test.
  bool inside;   ///< Stores do nothing without this.
  int turn = 0;  ///< Its place in a RowFragment.

  __device__ WholePack(Int first, std::int64_t end)
      : column(first < static_cast<Int>(end) ? first : 0), inside(first < static_cast<Int>(end)) {}

  __device__ static int skew_of(const Row&) { return 0; }
  __device__ int count() const { return inside ? kPackSize<T> : 0; }
  __device__ bool is_one_access(const Row&, unsigned) const { return true; }

  /// `values`, with `filler` in the columns outside the row.
  __device__ Values<T> inside_or(const Values<T>& values, float filler) const {
    return inside ? values : values.all(filler);
  }
};

inline bool takes_whole_packs(const RowGrid& grid, DType dtype) {
  return grid.compact() && grid.width * size_of(dtype) % kPackBytes == 0;
}

inline bool takes_whole_packs(const Rows& rows) {
  return rows.compact() && rows.aligned_to(kPackBytes);
}

/// A pack of any row. Columns outside the row load as zero and are not stored.
template <class T>
struct AnyPack {
  using Int = std::int64_t;

  Int column;  ///< Negative in the first pack of a skewed row.
  int behind;  ///< The same, counted up to a pack.
  int ahead;   ///< Columns from here to the end of the row, counted up to two packs.
  bool inside;
  int turn = 0;

  __device__ AnyPack(Int first, std::int64_t end)
      : column(first),
        behind(min(first, Int{kPackSize<T>})),
        ahead(max(min(end - first, Int{2 * kPackSize<T>}), Int{0})),
        inside(first < end) {}

  /// How many columns before a row of T its first pack must start, for all of them to be aligned.
  /// That changes which thread has a column, so it suits kernels whose bits do not depend on it.
  __device__ static int skew_of(const Row& row) {
    return row.step == 1 ? reinterpret_cast<std::uintptr_t>(row.data) % kPackBytes / sizeof(T) : 0;
  }

  __device__ int count() const { return min(ahead, kPackSize<T>); }
  __device__ bool is_whole() const { return behind >= 0 && ahead >= kPackSize<T>; }

  /// In a row where a pack's columns take `bytes`.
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

/// `row`, with the fact that it holds T spelled out, for the compiler to fold.
template <class T>
__device__ __forceinline__ Row holding(Row row) {
  row.dtype = kDTypeOf<T>;
  return row;
}

/// Likewise for the fact that it is present.
__device__ __forceinline__ Row required(Row row) {
  row.present = true;
  return row;
}

/// The column at which this thread's pack of a turn starts.
template <class T, class Int>
__device__ __forceinline__ Int column_of_turn(Int turn) {
  return (turn * blockDim.x + threadIdx.x) * kPackSize<T>;
}

/// A thread's packs of kPacks turns. Their loads go out together.
template <class T, int kPacks, template <class> class Where = WholePack>
struct RowFragment {
  using Int = typename Where<T>::Int;
  using Values = Floats<kPacks * kPackSize<T>>;

  Int first;
  std::int64_t width;

  /// The turns from `run * kPacks` on.
  __device__ RowFragment(Int run, std::int64_t row_width, int skew = 0)
      : first(column_of_turn<T>(run * kPacks) - skew), width(row_width) {}

  /// Whether this block has the row's first pack.
  __device__ bool starts_row() const { return first < Int{blockDim.x} * kPackSize<T>; }

  __device__ Where<T> operator[](int turn) const {
    Where<T> where(first + turn * blockDim.x * kPackSize<T>, width);
    where.turn = turn;
    return where;
  }

  /// The values of the fragment, from `make(where)` for those of each pack.
  template <class Make>
  __device__ __forceinline__ Values join(Make make) const {
    gpu::Values<T> packs[kPacks];
#pragma unroll
    for (int turn = 0; turn < kPacks; ++turn) packs[turn] = make((*this)[turn]);
    return Values::from([&](int i) { return packs[i / kPackSize<T>][i % kPackSize<T>]; });
  }

  /// Calls `run(where)` for each pack.
  template <class Run>
  __device__ __forceinline__ void for_each(Run run) const {
#pragma unroll
    for (int turn = 0; turn < kPacks; ++turn) run((*this)[turn]);
  }

  /// Calls `run(where, values)` for each pack.
  template <class Run>
  __device__ __forceinline__ void for_each(const Values& values, Run run) const {
    for_each(
        [&](const Where<T>& where) { run(where, values.template part<kPackSize<T>>(where.turn)); });
  }
};

/// Calls `run.operator()<packs>()`, where `packs` is a power of two up to kMaxPacks.
template <int kMaxPacks, class Run>
void with_packs(std::int64_t packs, Run run) {
  if constexpr (kMaxPacks > 1) {
    if (packs < kMaxPacks) return with_packs<kMaxPacks / 2>(packs, run);
  }
  run.template operator()<kMaxPacks>();
}

}  // namespace spotweld::gpu
