// The start of a weight, which one of a step's kernels brings into L2 for a matmul after it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "spotweld/tensor.hpp"

namespace spotweld::gpu {

struct WeightPrefetch {
  static constexpr int kPieceBytes = 4096;

  const std::byte* data = nullptr;
  std::uint32_t pieces = 0;

  /// At most `bytes` of a matrix, and none unless it is contiguous and aligned.
  static WeightPrefetch of(const TensorView& weight, std::int64_t bytes) {
    if (weight.strides[1] != 1 || weight.strides[0] != weight.shape[1] ||
        reinterpret_cast<std::uintptr_t>(weight.data) % 16 != 0) {
      return {};
    }
    bytes = std::min(bytes, weight.numel() * size_of(weight.dtype));
    return {static_cast<const std::byte*>(weight.data),
            static_cast<std::uint32_t>(bytes / kPieceBytes)};
  }
};

}  // namespace spotweld::gpu
