// Loads and applies softmax's mask on the GPU. A bool mask sets the elements where it is false to
// -inf, and any other mask is added.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/formats.hpp"
#include "gpu/rows/access.cuh"
#include "softmax/softmax_params.hpp"

namespace spotweld::gpu {

/// Loads the bools of one pack's columns as a single word, with the first in the lowest byte.
template <class T, template <class> class Where>
__device__ __forceinline__ auto load_flags(const Row& row, const Where<T>& where) {
  using Word = std::conditional_t<kPackSize<T> == 8, std::uint64_t, std::uint32_t>;
  const std::uint8_t* start = row.as<std::uint8_t>();
  if constexpr (std::is_same_v<Where<T>, AnyPackCoord<T>>) {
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

/// The same for a contiguous row at any alignment, with the loads of its bytes in flight together.
template <class T>
__device__ __forceinline__ auto load_flag_bytes(const Row& row, const AlignedPackCoord<T>& where,
                                                int width) {
  const std::uint8_t* first = row.as<std::uint8_t>() + where.column;
  const int count = width - where.column;
  decltype(load_flags(row, where)) flags = 0;
#pragma unroll
  for (int i = 0; i < kPackSize<T>; ++i)
    flags |= decltype(flags){i < count ? first[i] : std::uint8_t{}} << (8 * i);
  return flags;
}

template <class T, class Word>
__device__ __forceinline__ Values<T> apply_flags(const Values<T>& x, Word flags) {
  return Values<T>::from([&](int i) { return flags >> (8 * i) & 0xFF ? x[i] : -kInfinity; });
}

/// The same for a pack that is not widened.
template <class T, class Word>
__device__ __forceinline__ Pack<T> apply_flags(const Pack<T>& x, Word flags) {
  if constexpr (sizeof(T) == 4) {
    return Pack<T>::narrow(apply_flags<T>(x.widen(), flags));
  } else {
    const std::uint32_t hidden = Pack<T>::narrow(Values<T>::all(-kInfinity)).bits.x;
    const auto word = [&](int i, std::uint32_t pair) {
      const std::uint32_t bytes = __vcmpne4(static_cast<std::uint32_t>(flags >> (i / 2 * 32)), 0);
      const std::uint32_t kept = __byte_perm(bytes, 0, i % 2 ? 0x3322 : 0x1100);
      return (pair & kept) | (hidden & ~kept);
    };
    return {{word(0, x.bits.x), word(1, x.bits.y), word(2, x.bits.z), word(3, x.bits.w)}};
  }
}

/// Applies the mask to one pack. Columns outside the row become -inf too.
template <class T, template <class> class Where>
__device__ __forceinline__ Values<T> masked(Values<T> x, const Row& mask, const Where<T>& where) {
  if (mask) {
    x = mask.dtype == DType::kBool ? apply_flags<T>(x, load_flags(mask, where))
                                   : x + load<T>(mask, where);
  }
  return where.inside_or(x, -kInfinity);
}

/// Applies the mask to a whole fragment. All loads of the mask are issued before the first use of
/// x, so that their latencies overlap.
template <class T, int kPacks, template <class> class Where>
__device__ __forceinline__ auto masked(const FetchedPacks<T, kPacks>& fetched, const Row& mask,
                                       const RowFragment<T, kPacks, Where>& fragment) {
  const auto inside = [&](auto values_of) {
    return fragment.join([&](auto where) {
      return where.inside_or(values_of(load<T>(fetched, where), where), -kInfinity);
    });
  };
  if (!mask) return inside([](const Values<T>& x, auto) { return x; });
  if (mask.dtype == DType::kBool) {
    decltype(load_flags(mask, fragment[0])) flags[kPacks];
    fragment.for_each([&](auto where) { flags[where.index] = load_flags(mask, where); });
    return inside(
        [&](const Values<T>& x, auto where) { return apply_flags<T>(x, flags[where.index]); });
  }
  const auto additive_mask = load<T>(mask, fragment);
  return inside([&](const Values<T>& x, auto where) {
    return x + additive_mask.template part<kPackSize<T>>(where.index);
  });
}

/// True if all of softmax's operands can be accessed through AlignedPackCoord.
inline bool takes_aligned_packs(const SoftmaxParams& p) {
  const DType dtype = p.x.first.dtype;
  const bool flags = p.mask.first.dtype == DType::kBool;
  return takes_aligned_packs(p.grid, dtype) && takes_aligned_packs(p.x) &&
         takes_aligned_packs(p.out) && p.mask.compact() &&
         p.mask.aligned_to(flags ? kPackBytes / size_of(dtype) : kPackBytes);
}

}  // namespace spotweld::gpu
