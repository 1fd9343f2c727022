// Loads and stores for the CPU kernels, which walk along a row in chunks of up to kLanes columns. A
// chunk is held in one Floats. Rows may have any stride and alignment: a full chunk of a contiguous
// row is accessed directly, and any other goes through a small staging array.
#pragma once

#include <cstdint>

#include "core/rows.hpp"
#include "simd/convert.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// The columns of one chunk: `count` of them, at most kLanes, beginning at `first`.
struct Columns {
  std::int64_t first;
  int count;
  /// A promise that the chunk is full, and that every row it is used with is contiguous and
  /// unquantized. The compiler can then drop the staging path.
  bool dense = false;
};

/// Returns the chunk that begins at column `first`, cut short at `end`.
SPOTWELD_INLINE Columns chunk_at(std::int64_t first, std::int64_t end) {
  return {first, end - first < kLanes ? static_cast<int>(end - first) : kLanes};
}

/// Calls `run(columns)` for each chunk from `begin` to `end`, in order. Pass `dense` if all the
/// rows involved are contiguous and unquantized. Full chunks then get a loop of their own, which
/// has no function calls to force its constants out of registers.
///
/// This function is not SPOTWELD_INLINE because its callers are marked `flatten`, and g++ does not
/// apply `flatten` through an always-inline function.
template <class Run>
void for_each_chunk(std::int64_t begin, std::int64_t end, bool dense, Run run) {
  // The baseline build would gain nothing, because its multiply-adds are library calls.
  if constexpr (kThisIsa != Isa::kBaseline) {
    for (; dense && begin + kLanes <= end; begin += kLanes) run(Columns{begin, kLanes, true});
  }
  for (; begin < end; begin += kLanes) run(chunk_at(begin, end));
}

template <class Run>
void for_each_chunk(std::int64_t width, Run run) {
  for_each_chunk(0, width, false, run);
}

/// Copies a chunk of a row into `staging`, and fills the rest of `staging` with zeros.
template <class Element>
__attribute__((noinline)) void gather(const Row& row, Columns columns, Element (&staging)[kLanes]) {
  const Element* first = row.as<Element>() + columns.first * row.step;
  for (int i = 0; i < kLanes; ++i) staging[i] = i < columns.count ? first[i * row.step] : 0;
}

/// Copies the first `columns.count` elements of `staging` into a row.
template <class Element>
__attribute__((noinline)) void scatter(const Row& row, Columns columns, const Element* staging) {
  Element* first = row.as<Element>() + columns.first * row.step;
  for (int i = 0; i < columns.count; ++i) first[i * row.step] = staging[i];
}

/// Loads a chunk of a row of T. Lanes past the end of the chunk are zero.
template <class T>
SPOTWELD_INLINE Floats load_as(const Row& row, Columns columns) {
  using Element = typename T::Element;
  Element staging[kLanes];
  const bool direct = columns.dense || (row.step == 1 && columns.count == kLanes);
  if (!direct) gather(row, columns, staging);
  const Element* source = direct ? row.as<Element>() + columns.first : staging;
  return Floats::from([&](int i) {
    typename T::Register stored;
    __builtin_memcpy(&stored, source + i * kRegisterLanes, sizeof stored);
    return T::widen(stored);
  });
}

/// Loads a chunk of a row that holds either T or float32.
template <class T>
SPOTWELD_INLINE Floats load(const Row& row, Columns columns) {
  return row.dtype == DType::kFloat32 ? load_as<Float32>(row, columns) : load_as<T>(row, columns);
}

/// Prefetches kBytes at `offset` bytes from `base`, into L2 or, with kToL1, into L1. The address
/// need not be valid. Kernels use this where the hardware prefetcher falls short: in loops with
/// much arithmetic, and in passes that load nothing and would leave memory idle.
template <int kBytes, bool kToL1 = false>
SPOTWELD_INLINE void prefetch_lines(const void* base, std::int64_t offset) {
  constexpr int kCacheLineBytes = 64;
  const std::uintptr_t first = reinterpret_cast<std::uintptr_t>(base) + offset;
  for (int line = 0; line < kBytes; line += kCacheLineBytes) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a pointer may not point outside its tensor.
    __builtin_prefetch(reinterpret_cast<const void*>(first + line), 0, kToL1 ? 3 : 2);
  }
}

/// Prefetches the memory `ahead` bytes past a chunk of a row of T. Does nothing for an absent row.
template <class T>
SPOTWELD_INLINE void prefetch(const Row& row, Columns columns, std::int64_t ahead = 0) {
  constexpr int kSize = sizeof(typename T::Element);
  if (row) prefetch_lines<kLanes * kSize>(row.data, columns.first * kSize + ahead);
}

/// Rounds `values` to T and stores them in a chunk of a row.
template <class T>
SPOTWELD_INLINE void store(const Row& row, Columns columns, const Floats& values) {
  using Element = typename T::Element;
  Element staging[kLanes];
  const bool direct = columns.dense || (row.step == 1 && columns.count == kLanes);
  Element* target = direct ? row.as<Element>() + columns.first : staging;
#pragma GCC unroll 4
  for (int i = 0; i < kRegisters; i += 2) {
    const auto stored = narrow_two<T>(values.part[i], values.part[i + 1]);
    __builtin_memcpy(target + i * kRegisterLanes, &stored, sizeof stored);
  }
  if (!direct) scatter(row, columns, staging);
}

/// Copies the bits of a row of T.
template <class T>
SPOTWELD_INLINE void copy_columns(const Row& in, const Row& out, std::int64_t width) {
  using Element = typename T::Element;
  if (in.step == 1 && out.step == 1) {
    __builtin_memmove(out.data, in.data, width * sizeof(Element));
    return;
  }
  for (std::int64_t i = 0; i < width; ++i) {
    out.as<Element>()[i * out.step] = in.as<Element>()[i * in.step];
  }
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
