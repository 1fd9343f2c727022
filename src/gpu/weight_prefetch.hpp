// Describes the leading bytes of a weight that a kernel should prefetch into L2 for a later matmul,
// and how fast. gpu/weight_prefetch.cuh does the prefetching.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "gpu/runtime/queue.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld::gpu {

struct WeightPrefetch {
  static constexpr int kChunkBytes = 4096;
  /// For a kernel that runs for longer than it takes to fill L2.
  static constexpr int kUnlimitedCycles = std::numeric_limits<int>::max();

  const std::byte* data = nullptr;
  std::uint32_t chunks = 0;
  std::uint32_t bytes_per_cycle = 0;

  /// Covers as much of the start of a matrix as can be read in `cycles` and kept in L2. The result
  /// is empty unless the matrix is contiguous and 16-byte aligned.
  static WeightPrefetch of(const TensorView& weight, int cycles, const MemoryFacts& memory) {
    if (weight.strides[1] != 1 || weight.strides[0] != weight.shape[1] ||
        reinterpret_cast<std::uintptr_t>(weight.data) % 16 != 0) {
      return {};
    }
    // Reads can sustain about 93% of the peak, and this is nine tenths of that. More delays the
    // working CTAs' own loads.
    constexpr double kShareOfPeak = 0.839;
    const auto pace = static_cast<std::uint32_t>(kShareOfPeak * memory.bytes_per_cycle);
    // L2 has two partitions, and a line that SMs on both sides read takes room in each.
    const std::int64_t bytes = std::min(
        {weight.numel() * size_of(weight.dtype), std::int64_t{cycles} * pace, memory.l2_bytes / 2});
    return {static_cast<const std::byte*>(weight.data),
            static_cast<std::uint32_t>(bytes / kChunkBytes), pace};
  }
};

}  // namespace spotweld::gpu
