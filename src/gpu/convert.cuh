// Pack, the 16-byte unit in which kernels move data, and the device's number conversions. A
// conversion uses a hardware instruction where the GPU has one, and core/formats.hpp otherwise.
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

/// Calls `run.operator()<T>()`, where T is the device type of `dtype`: float, __half or
/// __nv_bfloat16.
template <class Run>
void with_dtype(DType dtype, Run run) {
  switch (dtype) {
    case DType::kFloat16: return run.template operator()<__half>();
    case DType::kBFloat16: return run.template operator()<__nv_bfloat16>();
    default: return run.template operator()<float>();
  }
}

/// Like with_dtype(), for kernels that exist only in float16 and bfloat16.
template <class Run>
void with_half_dtype(DType dtype, Run run) {
  if (dtype == DType::kFloat16) return run.template operator()<__half>();
  run.template operator()<__nv_bfloat16>();
}

/// The DType of the device type T.
template <class T>
inline constexpr DType kDTypeOf = std::is_same_v<T, float>    ? DType::kFloat32
                                  : std::is_same_v<T, __half> ? DType::kFloat16
                                                              : DType::kBFloat16;

/// The number of elements of T in a pack: 4 for float, and 8 for the 16-bit types.
template <class T>
inline constexpr int kPackSize = kPackBytes / sizeof(T);

/// The elements of one pack, widened to FP32 for arithmetic.
template <class T>
using Values = Floats<kPackSize<T>>;

/// A pack: 16 bytes of consecutive elements of T, which a thread moves with one 128-bit load or
/// store. widen() converts it to FP32, and narrow() rounds FP32 values into one.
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

  /// Returns the largest element, or NaN if any is NaN. 16-bit types are compared two at a time.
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

  /// Returns the largest absolute value. NaNs are ignored, and a pack of NaNs gives 0.
  __device__ __forceinline__ float amax() const {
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

  /// Returns the largest absolute value, or NaN if any is NaN.
  __device__ __forceinline__ float amax_or_nan() const {
    if constexpr (std::is_same_v<T, float>) {
      return widen().map([](float value) { return fabsf(value); }).largest();
    } else {
      Pair pairs[4];
      memcpy(pairs, &bits, sizeof bits);
      const Pair pair = __hmax2_nan(__hmax2_nan(__habs2(pairs[0]), __habs2(pairs[1])),
                                    __hmax2_nan(__habs2(pairs[2]), __habs2(pairs[3])));
      return __hmax_nan(pair.x, pair.y);
    }
  }

  /// Returns the larger element in each column, or NaN where either is NaN.
  __device__ __forceinline__ Pack max_or_nan(const Pack& other) const {
    if constexpr (std::is_same_v<T, float>) {
      const Values<T> a = widen(), b = other.widen();
      return narrow(Values<T>::from([&](int i) { return gpu::max_or_nan(a[i], b[i]); }));
    } else {
      Pair a[4], b[4];
      memcpy(a, &bits, sizeof bits);
      memcpy(b, &other.bits, sizeof bits);
      const auto word = [&](int i) { return bits_of_pair(__hmax2_nan(a[i], b[i])); };
      return {{word(0), word(1), word(2), word(3)}};
    }
  }

  __device__ __forceinline__ static Pack narrow(const Values<T>& values) {
    const auto word = [&](int i) {
      if constexpr (std::is_same_v<T, float>) {
        return bits_of(values[i]);
      } else if constexpr (std::is_same_v<T, __half>) {
        return bits_of_pair(__floats2half2_rn(values[2 * i], values[2 * i + 1]));
      } else {
        return bits_of_pair(__floats2bfloat162_rn(values[2 * i], values[2 * i + 1]));
      }
    };
    return {{word(0), word(1), word(2), word(3)}};
  }

 private:
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

  __device__ __forceinline__ static std::uint32_t bits_of_pair(Pair pair) {
    std::uint32_t word;
    memcpy(&word, &pair, sizeof word);
    return word;
  }
};

/// Encodes two values as E4M3, with `first` in the low byte.
__device__ __forceinline__ std::uint32_t encode_e4m3_pair(float first, float second) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3);
#else
  return encode_e4m3(first) | encode_e4m3(second) << 8;
#endif
}

/// Encodes two values as E5M2, with `first` in the low byte.
__device__ __forceinline__ std::uint32_t encode_e5m2_pair(float first, float second) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E5M2);
#else
  return encode_e5m2(first) | encode_e5m2(second) << 8;
#endif
}

/// Encodes up to eight values as E2M1, with the first in the lowest nibble. They must be products,
/// whose NaNs have no sign bit.
template <int N>
__device__ __forceinline__ std::uint32_t encode_e2m1_pack(const Floats<N>& values) {
  std::uint32_t codes = 0;
#if defined(__CUDA_ARCH_FEAT_SM100_ALL) || defined(__CUDA_ARCH_FEAT_SM103_ALL) || \
    defined(__CUDA_ARCH_FEAT_SM120_ALL)
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    const std::uint32_t pair =
        __nv_cvt_float2_to_fp4x2({values[i], values[i + 1]}, __NV_E2M1, cudaRoundNearest);
    codes |= pair << (4 * i);
  }
#else
  // These are the three ramps of encode_e2m1(), in units of the smallest subnormal, so that the
  // bits of their sum are the code. The upper two are subtracted, because a saturated NaN is 0.
  constexpr float kUnit = 0x1p-149F;
#pragma unroll
  for (int i = N - 1; i >= 0; --i) {
    const float v = fabsf(values[i]);
    float code = fmaf(__saturatef(fmaf(v, -0.5F, 3)), -kUnit, 3 * kUnit);
    code = fmaf(__saturatef(fmaf(v, -0.5F, 2)), -2 * kUnit, code);
    code = fmaf(fminf(v, 2), 2 * kUnit, code);
    codes = __funnelshift_l(bits_of(values[i]), codes, 1) * 8 + bits_of(code);
  }
#endif
  return codes;
}

}  // namespace spotweld::gpu
