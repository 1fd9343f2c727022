// Ways to get a row's data moving before the loads that need it.
#pragma once

#include <cstdint>

#include "core/rows.hpp"
#include "gpu/ptx.cuh"
#include "gpu/team.hpp"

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

/// The team brings a row into L1, if it is present and contiguous, and holds no register meanwhile.
/// This is a load: call it after wait_for_predecessor(), and wait_for_copies() before exiting.
///
/// It copies a word of each sector to where nobody looks. prefetch.global.L1 would be the plain
/// way, but on an H100 that is slower than no prefetch at all.
__device__ __forceinline__ void team_prefetch_l1(const Row& row, unsigned width) {
  constexpr unsigned kSectorBytes = 32;
  __shared__ std::uint32_t discarded[RowTeam::kMaxThreads];
  if (!row || row.step != 1) return;
  const unsigned bytes = width * element_bytes(row);
  const unsigned to_word = reinterpret_cast<std::uintptr_t>(row.data) % 4;  // 0 or 2.
#pragma unroll 1
  for (unsigned at = to_word + threadIdx.x * kSectorBytes; at + 4 <= bytes;
       at += blockDim.x * kSectorBytes) {
    copy_word_async(&discarded[threadIdx.y * blockDim.x + threadIdx.x], row.data + at);
  }
}

}  // namespace spotweld::gpu
