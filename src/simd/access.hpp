// Loads and stores of one stretch of a row, at any stride and alignment.
#pragma once

#include <cstdint>

#include "core/rows.hpp"
#include "simd/convert.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// Up to kLanes neighbouring columns.
struct Columns {
  std::int64_t first;
  int count;
  /// There are kLanes of them, and every row that they are used with is contiguous and unquantized.
  bool dense = false;
};

/// The columns from `first` on, as many as there are before `end` and fit.
SPOTWELD_INLINE Columns stretch_at(std::int64_t first, std::int64_t end) {
  return {first, end - first < kLanes ? static_cast<int>(end - first) : kLanes};
}

/// Calls `run(columns)` along part of a row, in order. If the rows allow `dense` columns, those get
/// a loop of their own, with no calls in it to push the constants out of the registers.
///
/// Callers are marked `flatten`, which g++ does not carry through a function that it must inline.
template <class Run>
void for_each_stretch(std::int64_t begin, std::int64_t end, bool dense, Run run) {
  if constexpr (kThisIsa != Isa::kBaseline) {  // Its multiply-adds are calls anyway.
    for (; dense && begin + kLanes <= end; begin += kLanes) run(Columns{begin, kLanes, true});
  }
  for (; begin < end; begin += kLanes) run(stretch_at(begin, end));
}

template <class Run>
void for_each_stretch(std::int64_t width, Run run) {
  for_each_stretch(0, width, false, run);
}

/// Copies the columns of a row into `staging`, and zeroes the rest of it.
template <class Element>
__attribute__((noinline)) void gather(const Row& row, Columns columns, Element (&staging)[kLanes]) {
  const Element* first = row.as<Element>() + columns.first * row.step;
  for (int i = 0; i < kLanes; ++i) staging[i] = i < columns.count ? first[i * row.step] : 0;
}

template <class Element>
__attribute__((noinline)) void scatter(const Row& row, Columns columns, const Element* staging) {
  Element* first = row.as<Element>() + columns.first * row.step;
  for (int i = 0; i < columns.count; ++i) first[i * row.step] = staging[i];
}

/// Reads a row of T. Lanes past the columns are zero.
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

/// Reads a row that holds either T or float32.
template <class T>
SPOTWELD_INLINE Floats load(const Row& row, Columns columns) {
  return row.dtype == DType::kFloat32 ? load_as<Float32>(row, columns) : load_as<T>(row, columns);
}

/// Asks for the kBytes of memory that lie `offset` bytes from `base`. The memory need not exist.
/// A loop with much arithmetic outruns the processor's own prefetch, and one that loads nothing
/// leaves memory idle. They come to L2, or with `kToL1` all the way.
template <int kBytes, bool kToL1 = false>
SPOTWELD_INLINE void prefetch_lines(const void* base, std::int64_t offset) {
  constexpr int kLineBytes = 64;
  const std::uintptr_t first = reinterpret_cast<std::uintptr_t>(base) + offset;
  for (int line = 0; line < kBytes; line += kLineBytes) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic could not leave the tensor.
    __builtin_prefetch(reinterpret_cast<const void*>(first + line), 0, kToL1 ? 3 : 2);
  }
}

/// The same for `ahead` bytes past some columns of a row of T, if that row is present.
template <class T>
SPOTWELD_INLINE void prefetch(const Row& row, Columns columns, std::int64_t ahead = 0) {
  constexpr int kSize = sizeof(typename T::Element);
  if (row) prefetch_lines<kLanes * kSize>(row.data, columns.first * kSize + ahead);
}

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

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
