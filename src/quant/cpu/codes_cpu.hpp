// Converts a chunk of up to kLanes values to FP8 codes in memory, and back.
#pragma once

#include <cstdint>

#include "quant/formats/fp8.hpp"
#include "simd/access.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// Calls `run.operator()<dtype>()`, which moves the branch on the dtype out of the caller's loop.
template <class Run>
SPOTWELD_INLINE void with_fp8_format(DType dtype, Run run) {
  if (dtype == DType::kFloat8E4M3) return run.template operator()<DType::kFloat8E4M3>();
  if (dtype == DType::kFloat8E5M2) return run.template operator()<DType::kFloat8E5M2>();
  run.template operator()<DType::kFloat8E4M3Fnuz>();
}

/// Divides `values` by the scale and stores their codes. It reads kLanes values even if `columns`
/// has fewer.
template <DType kDType>
SPOTWELD_INLINE void store_codes(const float* values, const Divisor& divisor, bool reciprocal,
                                 const Row& data, Columns columns) {
  // The codes are computed as 32-bit words and narrowed afterwards, because a loop that stores
  // bytes would be vectorized at half the width.
  std::uint32_t words[kLanes];
  if (reciprocal) {  // NOLINT(bugprone-branch-clone): the check cannot see into OpenMP loops.
#pragma omp simd
    for (int i = 0; i < kLanes; ++i) {
      words[i] = encode_fp8(kDType, values[i] * divisor.shift * divisor.inverse);
    }
  } else {
#pragma omp simd
    for (int i = 0; i < kLanes; ++i) {
      words[i] = encode_fp8(kDType, values[i] * divisor.shift / divisor.significand);
    }
  }
  std::uint8_t codes[kLanes];
  low_bytes(words, codes);
  if (data.step != 1 || columns.count != kLanes) return scatter(data, columns, codes);
  __builtin_memcpy(data.data + columns.first, codes, kLanes);
}

/// Loads codes and multiplies them by `scale`. It writes kLanes values even if `columns` has fewer.
template <DType kDType>
SPOTWELD_INLINE void load_codes(const Row& data, Columns columns, float scale, float* values) {
  std::uint8_t codes[kLanes];
  if (data.step == 1 && columns.count == kLanes) {
    __builtin_memcpy(codes, data.data + columns.first, kLanes);
  } else {
    gather(data, columns, codes);
  }
#pragma omp simd
  for (int i = 0; i < kLanes; ++i) values[i] = decode_fp8(kDType, codes[i]) * scale;
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
