// How softmax's GPU kernels read a mask.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/formats.hpp"
#include "gpu/rows/access.cuh"
#include "softmax/softmax_params.hpp"

namespace spotweld::gpu {

/// A pack's columns of a row of bools, the first in the lowest byte.
template <class T, template <class> class Where>
__device__ __forceinline__ auto load_flags(const Row& row, const Where<T>& where) {
  using Word = std::conditional_t<kPackSize<T> == 8, std::uint64_t, std::uint32_t>;
  const std::uint8_t* start = row.as<std::uint8_t>();
  if constexpr (std::is_same_v<Where<T>, AnyPack<T>>) {
    if (!where.is_one_access(row, sizeof(Word))) {
      Word flags = 0;
#pragma unroll 1
      for (int i = max(-where.behind, 0); i < where.count(); ++i) {
        flags |= Word{start[(where.column + i) * row.step]} << (8 * i);
      }
      return flags;
    }
  }
  return *reinterpret_cast<const Word*>(start + where.column);
}

template <class T, class Word>
__device__ __forceinline__ Values<T> kept(const Values<T>& x, Word flags) {
  return Values<T>::from([&](int i) { return flags >> (8 * i) & 0xFF ? x[i] : -kInfinity; });
}

/// `x` under its mask, with -inf for what is masked out or outside the row.
template <class T, template <class> class Where>
__device__ __forceinline__ Values<T> masked(Values<T> x, const Row& mask, const Where<T>& where) {
  if (mask)
    x = mask.dtype == DType::kBool ? kept<T>(x, load_flags(mask, where)) : x + load<T>(mask, where);
  return where.inside_or(x, -kInfinity);
}

/// The same for a fragment. All of the mask's loads go out before anything waits for those of x.
template <class T, int kPacks, template <class> class Where>
__device__ __forceinline__ auto masked(const Fetched<T, kPacks>& fetched, const Row& mask,
                                       const RowFragment<T, kPacks, Where>& fragment) {
  const auto inside = [&](auto values_of) {
    return fragment.join([&](auto where) {
      return where.inside_or(values_of(load<T>(fetched, where), where), -kInfinity);
    });
  };
  if (!mask) return inside([](const Values<T>& x, auto) { return x; });
  if (mask.dtype == DType::kBool) {
    decltype(load_flags(mask, fragment[0])) flags[kPacks];
    fragment.for_each([&](auto where) { flags[where.turn] = load_flags(mask, where); });
    return inside([&](const Values<T>& x, auto where) { return kept<T>(x, flags[where.turn]); });
  }
  const auto terms = load<T>(mask, fragment);
  return inside([&](const Values<T>& x, auto where) {
    return x + terms.template part<kPackSize<T>>(where.turn);
  });
}

/// Whether all of softmax's operands can be accessed at WholePack positions.
inline bool takes_whole_packs(const SoftmaxParams& p) {
  const DType dtype = p.x.first.dtype;
  const bool flags = p.mask.first.dtype == DType::kBool;
  return takes_whole_packs(p.grid, dtype) && takes_whole_packs(p.x) && takes_whole_packs(p.out) &&
         p.mask.compact() && p.mask.aligned_to(flags ? kPackBytes / size_of(dtype) : kPackBytes);
}

}  // namespace spotweld::gpu
