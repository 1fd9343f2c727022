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
};

/// Calls `run(columns)` along a row, in order.
template <class Run>
SPOTWELD_INLINE void for_each_stretch(std::int64_t width, Run run) {
  for (std::int64_t first = 0; first < width; first += kLanes) {
    run(Columns{first, width - first < kLanes ? static_cast<int>(width - first) : kLanes});
  }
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
  const bool direct = row.step == 1 && columns.count == kLanes;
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

template <class T>
SPOTWELD_INLINE void store(const Row& row, Columns columns, const Floats& values) {
  using Element = typename T::Element;
  Element staging[kLanes];
  const bool direct = row.step == 1 && columns.count == kLanes;
  Element* target = direct ? row.as<Element>() + columns.first : staging;
#pragma GCC unroll 8
  for (int i = 0; i < kRegisters; ++i) {
    const typename T::Register stored = T::narrow(values.part[i]);
    __builtin_memcpy(target + i * kRegisterLanes, &stored, sizeof stored);
  }
  if (!direct) scatter(row, columns, staging);
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
