// Number conversions on the device: by instruction where the GPU has one, else by core/formats.hpp.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp4.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

#include "core/formats.hpp"
#include "gpu/floats.cuh"
#include "gpu/rows/team.hpp"
#include "spotweld/dtype.hpp"

namespace spotweld::gpu {

/// Calls `run.operator()<T>()` with the device type of an activation dtype.
template <class Run>
void with_dtype(DType dtype, Run run) {
  switch (dtype) {
    case DType::kFloat16: return run.template operator()<__half>();
    case DType::kBFloat16: return run.template operator()<__nv_bfloat16>();
    default: return run.template operator()<float>();
  }
}

/// The same for float16 and bfloat16 alone.
template <class Run>
void with_half_dtype(DType dtype, Run run) {
  if (dtype == DType::kFloat16) return run.template operator()<__half>();
  run.template operator()<__nv_bfloat16>();
}

/// The inverse of with_dtype.
template <class T>
inline constexpr DType kDTypeOf = std::is_same_v<T, float>    ? DType::kFloat32
                                  : std::is_same_v<T, __half> ? DType::kFloat16
                                                              : DType::kBFloat16;

/// Elements of T in a pack.
template <class T>
inline constexpr int kPackSize = kPackBytes / sizeof(T);

/// One pack's values, as a kernel computes with them.
template <class T>
using Values = Floats<kPackSize<T>>;

/// One pack, as memory holds it.
template <class T>
struct Pack {
  uint4 bits;

  __device__ __forceinline__ Values<T> widen() const {
    const std::uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
    return Values<T>::from([&](int i) {
      if constexpr (std::is_same_v<T, float>) {
        return from_bits(words[i]);
      } else if constexpr (std::is_same_v<T, __half>) {
        return __half2float(__ushort_as_half(words[i / 2] >> (i % 2 * 16)));
      } else {
        return from_bits(i % 2 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16);
      }
    });
  }

  /// NaN if any element is. 16-bit types compare two at a time.
  __device__ __forceinline__ float largest() const {
    if constexpr (std::is_same_v<T, float>) {
      return widen().largest();
    } else {
      Pair pairs[4];
      memcpy(pairs, &bits, sizeof bits);
      const auto pair =
          __hmax2_nan(__hmax2_nan(pairs[0], pairs[1]), __hmax2_nan(pairs[2], pairs[3]));
      return __hmax_nan(pair.x, pair.y);
    }
  }

  /// It skips NaN, and is 0 if nothing is left.
  __device__ __forceinline__ float largest_magnitude() const {
    if constexpr (std::is_same_v<T, float>) {
      const auto x = widen().map([](float value) { return fabsf(value); });
      return fmaxf(fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3])), 0);
    } else {
      Pair pairs[4];
      memcpy(pairs, &bits, sizeof bits);
      const Pair pair = __hmax2(__hmax2(__habs2(pairs[0]), __habs2(pairs[1])),
                                __hmax2(__habs2(pairs[2]), __habs2(pairs[3])));
      return fmaxf(__hmax(pair.x, pair.y), 0);
    }
  }

  __device__ __forceinline__ static Pack narrow(const Values<T>& values) {
    const auto word = [&](int i) {
      if constexpr (std::is_same_v<T, float>) {
        return bits_of(values[i]);
      } else if constexpr (std::is_same_v<T, __half>) {
        return join(__floats2half2_rn(values[2 * i], values[2 * i + 1]));
      } else {
        return join(__floats2bfloat162_rn(values[2 * i], values[2 * i + 1]));
      }
    };
    return {{word(0), word(1), word(2), word(3)}};
  }

 private:
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

  __device__ __forceinline__ static std::uint32_t join(Pair pair) {
    std::uint32_t word;
    memcpy(&word, &pair, sizeof word);
    return word;
  }
};

/// Two E4M3 codes, the first in the low byte.
__device__ __forceinline__ std::uint32_t encode_e4m3_pair(float first, float second) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3);
#else
  return encode_e4m3(first) | encode_e4m3(second) << 8;
#endif
}

__device__ __forceinline__ std::uint32_t encode_e5m2_pair(float first, float second) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E5M2);
#else
  return encode_e5m2(first) | encode_e5m2(second) << 8;
#endif
}

/// Two E2M1 codes, the first in the low nibble.
__device__ __forceinline__ std::uint32_t encode_e2m1_pair(float first, float second) {
#if defined(__CUDA_ARCH_FEAT_SM100_ALL) || defined(__CUDA_ARCH_FEAT_SM103_ALL) || \
    defined(__CUDA_ARCH_FEAT_SM120_ALL)
  return __nv_cvt_float2_to_fp4x2({first, second}, __NV_E2M1, cudaRoundNearest);
#else
  return encode_e2m1(first) | encode_e2m1(second) << 4;
#endif
}

}  // namespace spotweld::gpu
