// Describes the leading bytes of a weight that a kernel should prefetch into L2 for a later matmul.
// gpu/weight_prefetch.cuh does the prefetching.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "spotweld/tensor.hpp"

namespace spotweld::gpu {

struct WeightPrefetch {
  static constexpr int kChunkBytes = 4096;

  const std::byte* data = nullptr;
  std::uint32_t chunks = 0;

  /// Covers up to `bytes` from the start of a matrix. The result is empty unless the matrix is
  /// contiguous and 16-byte aligned.
  static WeightPrefetch of(const TensorView& weight, std::int64_t bytes) {
    if (weight.strides[1] != 1 || weight.strides[0] != weight.shape[1] ||
        reinterpret_cast<std::uintptr_t>(weight.data) % 16 != 0) {
      return {};
    }
    bytes = std::min(bytes, weight.numel() * size_of(weight.dtype));
    return {static_cast<const std::byte*>(weight.data),
            static_cast<std::uint32_t>(bytes / kChunkBytes)};
  }
};

}  // namespace spotweld::gpu
