// Ways to get a row's data moving before the loads that need it.
#pragma once

#include <cstdint>

#include "core/rows.hpp"
#include "gpu/access.cuh"
#include "gpu/ptx.cuh"

namespace spotweld::gpu {

/// Of a row of activations or weights.
__device__ __forceinline__ unsigned element_bytes(const Row& row) {
  return row.dtype == DType::kFloat32 ? 4 : 2;
}

/// The team asks L2 for a row, if it is present and contiguous.
__device__ __forceinline__ void team_prefetch_l2(const Row& row, std::int64_t width) {
  constexpr int kLineBytes = 128;
  if (!row || row.step != 1) return;
  const std::int64_t bytes = width * element_bytes(row);
#pragma unroll 1
  for (std::int64_t at = threadIdx.x * kLineBytes; at < bytes; at += blockDim.x * kLineBytes) {
    prefetch_l2(row.data + at);
  }
}

/// One thread asks L2 for an aligned row of whole packs, if it is present. Tuned path only.
__device__ __forceinline__ void bulk_prefetch_l2(const Row& row, unsigned width) {
  if (row) prefetch_l2_bulk(row.data, width * element_bytes(row));
}

/// Brings a thread's fragments of rows into L1, and holds no register meanwhile. These are loads,
/// so they belong after wait_for_predecessor(), and need wait_for_copies() before the thread exits.
///
/// It copies a word of each 32-byte sector to shared memory that nobody reads. The assembler would
/// remove a plain load with no use, and on an H100 prefetch.global.L1 is slower than no prefetch.
class L1Warmer {
 public:
  __device__ L1Warmer() : slot_(threadIdx.y * blockDim.x + threadIdx.x) {}

  /// The dynamic shared memory that a block needs.
  static std::size_t shared_bytes(int rows, int packs, dim3 block) {
    return rows * packs * block.x * block.y * sizeof(std::uint32_t);
  }

  /// Does nothing for an absent row.
  template <class T, int kPacks>
  __device__ __forceinline__ void warm(const Row& row, const Fragment<T, kPacks>& fragment) {
    extern __shared__ std::uint32_t discarded[];
    if (!row) return;
#pragma unroll
    for (int turn = 0; turn < kPacks; ++turn, slot_ += blockDim.x * blockDim.y) {
      copy_word_async(&discarded[slot_], row.data + fragment[turn].column * element_bytes(row));
    }
  }

 private:
  unsigned slot_;
};

}  // namespace spotweld::gpu
